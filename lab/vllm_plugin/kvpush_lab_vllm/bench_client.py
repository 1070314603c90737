"""Runs `vllm bench serve` once for each line of input, a JSON list of its flags, and so imports vLLM only once."""

import json
import sys
from contextlib import redirect_stdout

from vllm.benchmarks.serve import add_cli_args, main
from vllm.utils.argparse_utils import FlexibleArgumentParser

FIGURES = ("completed", "failed", "median_ttft_ms", "median_tpot_ms")

if __name__ == "__main__":
    parser = FlexibleArgumentParser()
    add_cli_args(parser)
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            result = main(parser.parse_args(json.loads(line)))
        print(json.dumps({name: result[name] for name in FIGURES}), flush=True)
