"""Runs `vllm bench serve` once for each line of input, a JSON list of its flags, and so imports vLLM only once."""

import json
import sys
from contextlib import redirect_stdout
from statistics import mean, median

from vllm.benchmarks.serve import add_cli_args, main
from vllm.utils.argparse_utils import FlexibleArgumentParser

FIGURES = ("completed", "failed", "median_ttft_ms", "median_tpot_ms")

if __name__ == "__main__":
    parser = FlexibleArgumentParser()
    add_cli_args(parser)
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            result = main(parser.parse_args([*json.loads(line), "--save-detailed"]))
        figures = {name: result[name] for name in FIGURES}
        streams = [(first, gaps) for first, gaps in zip(result["ttfts"], result["itls"], strict=True) if len(gaps) > 1]
        if streams:
            figures["median_second_token_ms"] = 1e3 * median(first + gaps[0] for first, gaps in streams)
            figures["median_later_gap_ms"] = 1e3 * median(mean(gaps[1:]) for _, gaps in streams)
        print(json.dumps(figures), flush=True)
