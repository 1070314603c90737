"""One HTTP request from a router. It sees the engine's outputs go into vLLM's handler, and the answer come out.

vLLM's handlers are generators that pull: one asks for the next output only when all the events of the last have been
sent. That moment is the end of a step.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing

import msgspec

from kvpush_connector import journal
from kvpush_connector.asgi import Message, Send
from kvpush_connector.journal import Fault, Opening, Step, mark
from kvpush_connector.receipt import RECEIPT_HEADER, KvWait, Receipt, Steps
from kvpush_connector.serving.recorder import Recorder, ReplayDiffers
from kvpush_connector.vllm_adapter.frontend import Frontend, Output, Submission, is_refusal
from kvpush_connector.vllm_adapter.server_protocols import Outputs

log = logging.getLogger("vllm.kvpush")

STEPS_BETWEEN_PAUSES = 32  # a long replay must not hold up the server's other streams
SEQUENCES_BETWEEN_PAUSES = 64  # nor must a request of many sequences


class WatchedRequest:
    def __init__(self, frontend: Frontend, send: Send, wants_journal: bool, repeats_logprobs: bool) -> None:
        """With `repeats_logprobs`, the stream's last event holds all the logprobs again, so the journal needs them."""
        self.core_ids: list[str] = []  # of what has been submitted to the core
        self.is_answered = False  # to the end
        self._frontend, self._send, self._repeats_logprobs = frontend, send, repeats_logprobs
        self._recorder = Recorder() if wants_journal else None  # none also once the journal has been given up
        self._digest = b""
        self._opening: Opening | None = None
        self._replay: list[tuple[Step, Output]] = []
        self._fault: Fault | None = None
        self._is_streaming = self._is_open = self._awaits_kv = self._has_finished = False
        self._tokens = self._early_tokens = self._prompt_tokens = 0
        self._answer_counters: list[Callable[[], int]] = []  # one for each sequence
        self._unfinished = 0  # of its prompts
        self._steps: Steps | None = None
        self._kv_wait: KvWait | None = None
        self._cached_tokens: int | None = None
        self._moved_tokens = 0

    @property
    def receipt(self) -> Receipt:
        tokens = self._prompt_tokens, sum(count() for count in self._answer_counters)
        return Receipt(*tokens, self._steps, self._kv_wait, self._cached_tokens, self._moved_tokens)

    # Between vLLM's handler and its engine.

    async def submit(self, submission: Submission) -> None:
        """Sees a request just before the core does. If it has a journal, this rebuilds the detokenizer's state."""
        self.core_ids.append(submission.id)
        self._prompt_tokens += submission.prompt_tokens
        self._answer_counters.append(submission.count_answer_tokens)
        if len(self.core_ids) % SEQUENCES_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)
        self._awaits_kv, self._early_tokens = submission.awaits_kv, submission.early_tokens
        if len(self.core_ids) > 1 or not submission.can_resume:
            await self._stop_recording()
        if self._recorder:
            self._digest = submission.digest()
        if (steps := submission.take_journal()) is not None:
            try:
                await self._prepare_replay(submission, msgspec.convert(steps, list[Step]))
            except ValueError as error:
                await self._decline_to_resume(error)
                raise
        if submission.awaits_kv and self._frontend.has_our_connector:
            submission.ask_for_kv_wait()

    async def follow(self, outputs: Outputs) -> Outputs:
        """Passes the engine's outputs on to the handler, after those of the journal."""
        self._unfinished += 1
        try:
            async with aclosing(outputs):
                async for raw in outputs:
                    output = Output(raw)
                    self._tokens += len(output.tokens)
                    self._has_finished = output.is_last
                    if output.is_last:
                        await self._add_to_receipt(output)
                    if fault := self._fault_in(output):
                        await self._report(fault)
                    if not self._recorder:
                        yield raw
                        continue
                    if not self._is_open:
                        async with aclosing(self._open(self._recorder)) as replayed:
                            async for each in replayed:
                                yield each
                    step = self._step_of(output)
                    yield raw
                    if step and self._recorder:
                        await self._send_body(self._recorder.end_step(step))
        except Exception as error:
            await self._report(self._frontend.fault or (Fault.DECLINED if is_refusal(error) else Fault.REQUEST))
            raise

    # Between vLLM's handler and the router.

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            await self._send(self._start(message))
            return
        body, self.is_answered = message.get("body", b""), not message.get("more_body")
        if self._is_streaming and self.is_answered:
            await self._end_stream(body)
        elif not (self._is_streaming and self._recorder):
            await self._send(message)
        elif body.startswith(b":"):  # a keep-alive, which belongs to no step
            await self._send_body(body + mark(journal.KEEP_ALIVE))
        else:
            self._recorder.hold(body)

    async def handler_failed(self) -> None:
        """Notes that vLLM's handler has hit an exception. On an engine that is well, the request caused it."""
        await self._report(self._frontend.fault or Fault.REQUEST)

    def _start(self, message: Message) -> Message:
        headers, status = list(message.get("headers", ())), message["status"]
        self._is_streaming = dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
        if status >= 500 and not self._fault:
            self._fault = self._frontend.fault or (Fault.DECLINED if status == 503 else Fault.REQUEST)
        if self._fault:
            headers.append((journal.FAULT_HEADER.encode(), self._fault.encode()))
        if self._has_finished and 0 < self._tokens <= self._early_tokens:
            headers.append((journal.EARLY_END_HEADER.encode(), b"1"))
        if self._has_finished and not self._is_streaming:
            headers.append((RECEIPT_HEADER.encode(), msgspec.json.encode(self.receipt)))
        return message | {"headers": headers}

    async def _end_stream(self, body: bytes) -> None:
        if self._recorder and not self._has_finished:
            await self.handler_failed()  # it has caught the exception, and made an error event of it
        if self._recorder:
            self._recorder.hold(body)
            body = self._recorder.take_held() + mark(journal.END)
        self._is_streaming = False
        await self._send({"type": "http.response.body", "body": body})

    async def _send_body(self, body: bytes) -> None:
        if self._is_streaming and body:
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _add_to_receipt(self, last: Output) -> None:
        """A stream's receipt goes ahead of its last events, at which many clients hang up."""
        self._unfinished -= 1
        self._steps, self._kv_wait = self._steps or last.steps, last.take_kv_wait()
        self._moved_tokens += last.take_moved_tokens()
        if (cached := last.cache_figures[0]) is not None:
            self._cached_tokens = (self._cached_tokens or 0) + cached
        if not (self._unfinished or last.is_aborted or last.has_failed):
            await self._send_body(mark(journal.RECEIPT, msgspec.json.encode(self.receipt)))

    # Faults.

    def _fault_in(self, output: Output) -> Fault | None:
        if output.is_aborted:
            return self._frontend.fault or Fault.DECLINED
        if not output.has_failed:
            return None
        if self._tokens > self._early_tokens:
            return Fault.REQUEST  # its grammar has rejected a token, for example
        return Fault.HANDOFF if self._awaits_kv else Fault.DECLINED

    async def _report(self, fault: Fault) -> None:
        """Tells the router of the request's first fault, ahead of the events that vLLM makes of it."""
        if self._fault is None:
            self._fault = fault
            await self._send_body(mark(journal.FAULT, fault.encode()))
            await self._stop_recording()

    # The journal.

    async def _stop_recording(self) -> None:
        """Lets events pass from now on. A resumed stream keeps its ids only up to here."""
        recorder, self._recorder = self._recorder, None
        if recorder:
            await self._send_body(recorder.take_held())

    async def _prepare_replay(self, submission: Submission, steps: list[Step]) -> None:
        self._opening = steps[0].opening if steps else None
        if not self._recorder or not self._opening:
            raise ValueError("it is not a stream that this engine keeps a journal of")
        if self._opening.digest != self._digest:
            raise ValueError("this engine has built another prompt, or runs another model")
        submission.resume_after([token for step in steps for token in step.tokens])
        for number, step in enumerate(steps, 1):
            self._replay.append((step, submission.replay(step)))
            if number % STEPS_BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)

    async def _open(self, recorder: Recorder) -> Outputs:
        """Yields the journal's outputs, if there are any, and then opens the stream.

        It runs when the engine's first output has come, so a resume that fails before that costs no replay.
        """
        replay, self._replay = self._replay, []
        for number, (step, output) in enumerate(replay, 1):
            assert self._opening
            output.set_cache_figures(self._opening)
            yield output.raw
            try:
                recorder.end_replayed_step(step)
            except ReplayDiffers as error:
                await self._decline_to_resume(error)
                raise
            if number % STEPS_BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)
        self._is_open = True
        await self._send_body(mark(journal.OPEN))

    def _step_of(self, output: Output) -> Step | None:
        """Describes an output for the journal. The last has no step, and one with no tokens joins the next."""
        if self._opening:
            output.set_cache_figures(self._opening)
        if output.is_last or not output.tokens:
            return None
        step = Step(output.tokens, events=0, logprobs=output.logprobs(with_alternatives=self._repeats_logprobs))
        if not self._opening:
            step.opening = self._opening = Opening(self._digest, *output.cache_figures)
        return step

    async def _decline_to_resume(self, error: Exception) -> None:
        log.warning("kvpush: cannot resume request %r: %s", self.core_ids[-1], error)
        await self._report(Fault.DECLINED)
