"""The path of a request through vLLM's API server, as the `serving` package sees it. It does not import vLLM."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from kvpush_connector import contract, journal
from kvpush_connector.asgi import AsgiApp
from kvpush_connector.journal import Fault, Logprob, Opening, Step
from kvpush_connector.receipt import KV_WAIT_PARAMETER, MOVED_PARAMETER, KvWait, Steps
from kvpush_connector.vllm_adapter import server_protocols as protocols
from kvpush_connector.vllm_adapter.first_token import is_portable
from kvpush_connector.vllm_adapter.protocols import ModelConfig
from kvpush_connector.vllm_adapter.request import describe_prompt, read_transfer_params
from kvpush_connector.vllm_adapter.server_protocols import Outputs

LOWEST_LOGPROB = -9999.0  # as vLLM shows it, since JSON has no infinity
DIGEST_BYTES = 16
REFUSALS = {*protocols.Refusals.__annotations__, *protocols.RefusalsSince035.__annotations__}


@dataclass
class _Logprob:
    logprob: float
    rank: int | None
    decoded_token: str | None


def is_refusal(error: Exception) -> bool:
    return any(kind.__name__ in REFUSALS for kind in type(error).__mro__)


class Output:
    """One output of the engine for one request."""

    def __init__(self, raw: protocols.RequestOutput) -> None:
        self.raw, self.is_last = raw, raw.finished
        self.tokens = [token for each in raw.outputs for token in each.token_ids]
        reasons = [each.finish_reason for each in raw.outputs]
        self.is_aborted, self.has_failed = "abort" in reasons, "error" in reasons

    @property
    def cache_figures(self) -> tuple[int | None, int | None]:
        return self.raw.num_cached_tokens, self.raw.num_cache_creation_tokens

    @property
    def steps(self) -> Steps | None:
        times = self.raw.metrics
        if not (times and times.queued_ts and times.scheduled_ts):
            return None
        return Steps(
            max(0.0, times.scheduled_ts - times.queued_ts), max(0.0, times.first_token_ts - times.scheduled_ts)
        )

    def take_kv_wait(self) -> KvWait | None:
        return msgspec.convert(self._take(KV_WAIT_PARAMETER), KvWait | None)

    def take_moved_tokens(self) -> int:
        return msgspec.convert(self._take(MOVED_PARAMETER) or 0, int)

    def _take(self, name: str) -> object:
        """Removes what the core has added, or vLLM would put it in the client's answer."""
        if not (transfer := self.raw.kv_transfer_params):
            return None
        value = transfer.pop(name, None)
        self.raw.kv_transfer_params = transfer or None
        return value

    def set_cache_figures(self, opening: Opening) -> None:
        self.raw.num_cached_tokens = opening.cached_tokens
        self.raw.num_cache_creation_tokens = opening.cache_creation_tokens

    def logprobs(self, with_alternatives: bool) -> list[list[Logprob]]:
        """Lists each token's logprob, and if asked for, those of the tokens that were not chosen."""
        return [
            [
                (token, max(LOWEST_LOGPROB, each.logprob), each.rank, each.decoded_token)
                for token, each in position.items()
                if with_alternatives or token == chosen
            ]
            for chosen, position in zip(self.tokens, self.raw.outputs[0].logprobs or (), strict=False)
        ]


class Submission:
    """A request that has its state in the API server, and is about to go to the core."""

    def __init__(self, raw: protocols.CoreRequest, state: protocols.RequestState, model: ModelConfig) -> None:
        assert raw.sampling_params
        self.id, self._raw, self._sampling, self._state, self._model = (
            raw.request_id,
            raw,
            raw.sampling_params,
            state,
            model,
        )
        self.prompt_tokens = 0 if state.request_index else state.prompt_len  # as in vLLM's usage, a prompt counts once
        self.count_answer_tokens = state.detokenizer.num_output_tokens  # whether or not an output has shown them yet
        self._transfer = read_transfer_params((self._sampling.extra_args or {}).get("kv_transfer_params"), self.id)
        self.awaits_kv = self._transfer.do_remote_prefill
        # How many tokens the core may send before the KV has landed.
        self.early_tokens = int(self._transfer.first_token and is_portable(self._sampling))

    @property
    def can_resume(self) -> bool:
        """Whether it is one sequence, and its outputs follow from its tokens and their logprobs alone."""
        is_plain = self._sampling.prompt_logprobs is None and self._raw.prompt_embeds is None
        return is_plain and self._state.parent_req is None

    def digest(self) -> bytes:
        pairing_key = os.environ.get(contract.PAIRING_KEY_VARIABLE, "")
        return describe_prompt(self._raw, pairing_key).digest[:DIGEST_BYTES]

    def take_journal(self) -> object:
        steps, self._transfer.journal = self._transfer.journal, None
        return steps

    def resume_after(self, tokens: list[int]) -> None:
        """Has the core start with these output tokens. Raises ValueError if it must not."""
        room = self._model.max_model_len - len(self._raw.prompt_token_ids or ())
        most_tokens = min(room, self._sampling.max_tokens or room)
        journal.check_resumed_tokens(tokens, self._model.get_vocab_size(), most_tokens)
        self._transfer.resumed_tokens = tokens
        self._tell_core()

    def ask_for_kv_wait(self) -> None:
        self._transfer.kv_wait = True
        self._tell_core()

    def _tell_core(self) -> None:
        """Only for our own connector, since this drops the parameters that it does not know."""
        transfer = {"kv_transfer_params": self._transfer.as_dict()}
        self._sampling.extra_args = {**(self._sampling.extra_args or {}), **transfer}

    def replay(self, step: Step) -> Output:
        """Makes a step's output again, which also rebuilds half-sent characters and text held back for stop strings."""
        state = self._state
        if state.detokenizer.update(step.tokens, False):
            raise ValueError("it holds a stop string")
        if (logprobs := state.logprobs_processor.logprobs) is not None:
            if len(step.logprobs) != len(step.tokens):
                raise ValueError("it lacks logprobs")
            for position in step.logprobs:
                logprobs.append({token: _Logprob(value, rank, text) for token, value, rank, text in position})
        output = state.make_request_output(step.tokens, None, None, None)
        if output is None:
            raise ValueError("this engine sends tokens in larger groups")
        return Output(output)


class Frontend:
    def __init__(self, app: protocols.App, has_our_connector: bool) -> None:
        self._app, self._client, self.has_our_connector = app, app.state.engine_client, has_our_connector
        self.is_draining = False

    @property
    def fault(self) -> Fault | None:
        """Says why the engine can serve no new request, if that is so."""
        return Fault.DRAINING if self.is_draining else Fault.CRASHED if self._client.errored else None

    def abort(self, core_ids: list[str]) -> None:
        """Gives each request a last output that says it was aborted. The core is not told, as it is about to end."""
        self._client.output_processor.abort_requests(core_ids, internal=True)

    def hook(
        self,
        serve: AsgiApp,
        follow: Callable[[Outputs], Outputs],
        submit: Callable[[Submission], Awaitable[None]],
        on_drain: Callable[[float], None],
    ) -> AsgiApp:
        """Puts the four functions into vLLM's path. Returns the routes, which `serve` must call.

        `serve` goes inside all middleware, because one that is written as a function passes events on in a task of
        its own. Outside it, a step's events could not be told from the next one's.
        """
        from starlette.middleware.errors import ServerErrorMiddleware  # which only an engine has

        client, router, config = self._client, self._app.router, self._app.state.vllm_config
        generate, add_request, shutdown = client.generate, client.engine_core.add_request_async, client.shutdown

        async def add_watched_request(request: protocols.CoreRequest) -> None:
            state = client.output_processor.request_states.get(request.request_id)
            if state and request.sampling_params:
                try:
                    await submit(Submission(request, state, config.model_config))
                except BaseException:
                    self.abort([request.request_id])  # or its state would stay for ever
                    raise
            await add_request(request)

        def drain(timeout: float | None = None) -> None:
            if timeout is not None and not self.is_draining:  # only a signal gives a timeout
                self.is_draining = True
                on_drain(timeout)
            shutdown(timeout)

        client.generate = lambda *args, **kwargs: follow(generate(*args, **kwargs))
        client.engine_core.add_request_async = add_watched_request  # type: ignore[method-assign]
        client.shutdown = drain  # type: ignore[method-assign]
        # vLLM turns an unexpected exception into a 500 outside all middleware, where no header can be added.
        routes: AsgiApp = ServerErrorMiddleware(router.middleware_stack, self._app.exception_handlers[Exception])
        router.middleware_stack = serve
        return routes
