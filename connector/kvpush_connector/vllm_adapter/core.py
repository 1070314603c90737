"""vLLM's engine core, as the handoff's schedulers see it."""

import inspect
import os
import threading
import traceback
from collections.abc import Callable

from kvpush_connector.compatibility import UnknownVllm
from kvpush_connector.contract import MULTI_CONNECTOR, own_span
from kvpush_connector.handoff.messages import Blocks, Prompt
from kvpush_connector.journal import check_resumed_tokens
from kvpush_connector.vllm_adapter import layout, protocols
from kvpush_connector.vllm_adapter.first_token import FirstTokens
from kvpush_connector.vllm_adapter.prefix_cache import FULL, PrefixCache
from kvpush_connector.vllm_adapter.protocols import AllocatedBlocks, BlockIds, CacheManager, Handshakes, VllmConfig
from kvpush_connector.vllm_adapter.request import Request, describe_prompt
from kvpush_connector.vllm_adapter.survey import survey_ranks
from kvpush_connector.vllm_adapter.waiting import WaitingLine

TRANSFER_ID = {"transfer_id": "kvpush"}  # since 0.36, vLLM computes the prompt of a request that has none


class Core:
    _cache: CacheManager  # vLLM binds it later, and the next comes with it
    prefixes: PrefixCache

    def __init__(self, stock: protocols.StockScheduler, config: VllmConfig, messages: protocols.EngineMessages) -> None:
        """Call it while the engine's core is being built."""
        self._stock, self._config = stock, config
        parallel, self.engine_id = config.parallel_config, config.kv_transfer_config.engine_id
        self.ranks, self.stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        self.data_rank, self._has_siblings = parallel.data_parallel_rank, parallel.data_parallel_size > 1
        self.most_tokens_of_siblings = config.scheduler_config.max_num_batched_tokens * self._has_siblings  # in a step
        self.settings, self.block_tokens = config.kv_transfer_config.kv_connector_extra_config, stock.block_size
        self._engine, self._messages = find_engine(), messages
        self.drafter_outlasts_step = layout.drafter_outlasts_step(config)
        self._is_sparse = any(rank.is_sparse for rank in survey_ranks(self._engine))
        self.first_tokens = FirstTokens(self._engine, config, messages)
        self.waiting_line = WaitingLine(self._engine)
        self.steps_at_once, self.moves_prefixes = config.max_concurrent_batches, False
        self.has_tier = self._engine.vllm_config.kv_transfer_config.kv_connector == MULTI_CONNECTOR
        self._prompt_variant = ""
        if any(stock.blocks_per_sw) and not stock._prefill_backoff():
            # Decode runs the prompt's last token again, and with a sliding window that token may need a block that
            # vLLM has already left out of the transfer. If prefill stops one token short, the right blocks are sent.
            stock._prefill_backoff = lambda: 1  # type: ignore[method-assign]
            self._prompt_variant = "all but the last token"  # so that an engine without this fix never pairs with us

    def bind(self, cache: CacheManager) -> None:
        self._cache = cache
        self.prefixes = PrefixCache(cache, self._engine, self.has_tier)
        is_all_sent = len(self._stock.kv_cache_config.transfer_group_ids) == len(cache.coordinator.single_type_managers)
        is_in_one_pod = self.stages == 1 and own_span() is None
        is_exact = self.prefixes.holds_only_attention and not (self._is_sparse or self.drafter_outlasts_step)
        # vLLM seeds these hashes at random, so no two engines would know a block by the same one.
        is_xxhash = "xxhash" in self._config.cache_config.prefix_caching_hash_algo
        has_own_hashes = is_xxhash and "PYTHONHASHSEED" not in os.environ
        self.moves_prefixes = is_exact and is_all_sent and is_in_one_pod and not has_own_hashes

    def defer_frees(self) -> None:
        """Has vLLM keep an ended request's blocks until its last step has run, as it does by itself on decode.

        A peer's write could otherwise land in a block that a step still uses. Call it before any step has a request.
        """
        self._engine.scheduler.defer_block_free |= self.steps_at_once > 1

    @property
    def is_draining(self) -> bool:
        return bool(self._engine.shutdown_state)

    def check_receives(self, request: Request) -> None:
        """Takes a made-up request, and raises unless vLLM would wait for its KV.

        No signature shows it when a new vLLM needs more of a request. Decode would then compute every prompt itself,
        and give the right answers.
        """
        self.prepare_to_receive(request)
        if not self.tokens_to_receive(request, 0):
            raise UnknownVllm("this vLLM would compute the prompts whose KV it should receive")

    def serve_side_channel(self, serve: Callable[[Handshakes, threading.Event], None]) -> None:
        """Has vLLM run `serve` in place of its own listener. That starts once every rank's handshake is known."""

        def listen(handshakes: Handshakes, ready: threading.Event, stop: threading.Event, host: str, port: int) -> None:
            ready.set()
            serve(handshakes, stop)

        self._stock._nixl_handshake_listener = listen  # type: ignore[method-assign, assignment]

    def describe_prompt(self, request: Request) -> Prompt:
        return describe_prompt(request.raw, self._prompt_variant)

    def wake(self) -> None:
        """Makes the core take a step. It sleeps on its input queue when idle."""
        self._engine.input_queue.put_nowait((self._messages.EngineCoreRequestType["WAKEUP"], None))

    def decline(self, request: Request) -> None:
        """Ends a request as aborted, so that its router takes it to another engine. Any thread may call it."""
        messages, engine = self._messages, self._engine
        output = messages.EngineCoreOutput(request.id, [], finish_reason=messages.FinishReason["ABORT"])
        outputs = messages.EngineCoreOutputs(outputs=[output], weight_version=engine.get_weight_version())
        engine.output_queue.put_nowait((request.raw.client_index, outputs))
        engine.input_queue.put_nowait((messages.EngineCoreRequestType["ABORT"], [request.id]))

    def sleep_until_woken(self, most_seconds: float) -> None:
        """Blocks the core's own thread until it has input, which `wake` also gives it."""
        inputs = self._engine.input_queue
        with inputs.not_empty:
            if not inputs.queue:
                inputs.not_empty.wait(most_seconds)

    @property
    def is_in_lockstep(self) -> bool:
        """Whether some endpoint of a data-parallel engine has a request. All of them then take every step together."""
        return self._has_siblings and self._engine.engines_running

    @property
    def has_unread_input(self) -> bool:
        return not self._engine.input_queue.empty()

    # Resumed streams.

    def resume(self, request: Request, tokens: object) -> list[int]:
        """Gives a new request the output tokens that another engine made, and returns them. Raises ValueError.

        It then looks like one that was preempted, so its penalties and its limits count those tokens.
        """
        model = self._config.model_config
        most_tokens = min(request.raw.max_tokens, model.max_model_len - request.prompt_tokens)
        checked = check_resumed_tokens(tokens, model.get_vocab_size(), most_tokens)
        request.raw.append_output_token_ids(checked)
        request.raw.prefill_stats = None  # with these, vLLM asserts that a cache hit ends within the prompt
        return checked

    def advance_grammar(self, request: Request, tokens: list[int]) -> None:
        """Moves a resumed request's grammar past its tokens. Call it once, when the grammar has been compiled."""
        structured = request.raw.structured_output_request
        if structured and not self._engine.structured_output_manager.accept_tokens(request.raw, tokens):
            structured.grammar.accept_tokens = lambda *_: False  # vLLM then ends the request with an error

    # The cache.

    @property
    def spare_tokens(self) -> int:
        """The room that is left in an empty cache beside the longest possible prompt."""
        longest = self.room_for(self._config.model_config.max_model_len)
        return self.cache_tokens - longest - self.block_tokens  # vLLM keeps a block

    @property
    def used_tokens(self) -> int:
        return round(self.cache_tokens * (1 - self._cache.block_pool.get_num_free_blocks() / self.total_blocks))

    @property
    def cache_tokens(self) -> int:
        return self._config.cache_config.kv_cache_size_tokens or self.total_blocks * self.block_tokens

    def room_for(self, prompt_tokens: int) -> int:
        """The most room that a prompt takes, in tokens: each cache group may need a block more than it fills."""
        return prompt_tokens + len(self._stock.kv_cache_config.transfer_group_ids) * self.block_tokens

    def blocks_for(self, tokens: int) -> int:
        """The blocks that hold a prompt's KV. A window's and a state's do not grow with its length."""
        blocks, managers = 0, self._cache.coordinator.single_type_managers
        for group, window in zip(
            self._stock.kv_cache_config.transfer_group_ids, self._stock.blocks_per_sw, strict=True
        ):
            whole = 1 if type(managers[group]).__name__ == "MambaManager" else -(-tokens // managers[group].block_size)
            blocks += min(whole, window or whole)
        return blocks

    def make_room_for_first_token(self, request: Request) -> bool:
        """Call it as vLLM admits a request that will receive its KV. Returns false if that token has no room.

        vLLM admits it with blocks for the prompt alone. It preempts nothing for a request that has yet to run, so if
        such requests filled the cache and each needed one more block, none would ever run.
        """
        if self._stock._prefill_backoff():
            return False  # prefill leaves the prompt's end to decode, and so has no token for it
        if all(request.prompt_tokens % group.block_size for group in self._cache.coordinator.single_type_managers):
            return True
        tokens = request.prompt_tokens + 1 - request.raw.num_computed_tokens
        return self._cache.allocate_slots(request.raw, tokens, delay_cache_blocks=True) is not None

    @property
    def total_blocks(self) -> int:
        return self._cache.block_pool.num_gpu_blocks

    def pin(self, block_ids: BlockIds) -> Blocks:
        """Takes a reference to the blocks, so that vLLM cannot reuse them even after their request has ended."""
        blocks = tuple(map(tuple, block_ids))
        self._cache.block_pool.touch(self._pool_blocks(blocks))
        return blocks

    def unpin(self, blocks: Blocks) -> None:
        self._cache.block_pool.free_blocks(reversed(self._pool_blocks(blocks)))  # a prompt's end is evicted first

    def _pool_blocks(self, blocks: Blocks) -> list[object]:
        return [self._cache.block_pool.blocks[block] for group in blocks for block in group]

    # Prefill.

    def prepare_to_send(self, request: Request) -> None:
        """Prepares a request on prefill. For some models this shortens the prompt, and decode computes its end."""
        request.raw.kv_transfer_params = {"do_remote_decode": True, **TRANSFER_ID}
        self._stock.on_new_request(request.raw)

    def final_block_tokens(self) -> list[int | None]:
        """For each cache group, its block size if a full block never changes or moves, and so may be pushed early.

        That holds for full attention and MLA, a drafter's included if its step waits for it. It is unproven for sparse
        attention.
        """
        groups = self._stock.kv_cache_config.transfer_group_ids
        managers = [self._cache.coordinator.single_type_managers[group] for group in groups]
        if self.drafter_outlasts_step or self._is_sparse:
            return [None] * len(managers)
        return [each.block_size if type(each).__name__ == FULL else None for each in managers]

    def final_tokens(self, request: Request) -> int:
        """How many of a running request's tokens have KV that will not change.

        A drafter of several modules writes its last few tokens again in the next step.
        """
        speculation = self._config.speculative_config
        return max(0, request.finished_tokens - (speculation.num_speculative_tokens if speculation else 0))

    def blocks_of(self, request: Request) -> BlockIds:
        """Returns the blocks that a request has so far, in each cache group that is transferred."""
        blocks = self._cache.get_block_ids(request.id)
        return [blocks[group] for group in self._stock.kv_cache_config.transfer_group_ids]

    def blocks_to_send(self, all_blocks: BlockIds) -> BlockIds:
        return self._stock.get_exchange_clipped_blocks(all_blocks)

    # Decode.

    def prepare_to_receive(self, request: Request) -> None:
        request.raw.kv_transfer_params = {"do_remote_prefill": True, **TRANSFER_ID}

    def tokens_to_receive(self, request: Request, cached_tokens: int) -> int:
        return self._stock.get_num_new_matched_tokens(request.raw, cached_tokens)[0]

    def receive_only_once(self, request: Request) -> None:
        """Makes the request compute its own KV if it is ever preempted."""
        request.raw.kv_transfer_params = {"do_remote_prefill": False}

    def blocks_to_receive(self, allocated: AllocatedBlocks) -> BlockIds:
        return self._stock.get_exchange_clipped_blocks(allocated.get_unhashed_block_ids_all_groups())


def find_engine() -> protocols.EngineCore:
    """Finds the engine core among the callers. vLLM has no hook to wake it, or to reach its grammars and ranks."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if hasattr(frame.f_locals.get("self"), "input_queue"):
            return frame.f_locals["self"]
    raise UnknownVllm("the engine's core does not run in a process of its own, as under `vllm serve`")
