"""Turn the custom nodes of mmcv and mmdeploy in an ONNX file into standard ONNX."""

import argparse

from rtkernels import onnx
from rtkernels.cli import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN.onnx", help="the model to read")
    parser.add_argument("target", metavar="OUT.onnx", help="where to write it; may be IN.onnx")
    parser.add_argument("--no-loop", action="store_true", help="write no Loop nodes, at the cost of memory")
    parser.add_argument("--keep-unknown", action="store_true", help="leave other custom nodes in place")


def run(args: argparse.Namespace) -> int:
    form = "no-loop" if args.no_loop else "standard"
    try:
        count = onnx.convert(args.source, args.target, form=form, keep_unknown=args.keep_unknown)
    except (ImportError, OSError, ValueError) as error:
        raise CommandError(str(error)) from error
    print(f"Wrote {args.target}: {count} custom node{'' if count == 1 else 's'} replaced.")
    return 0
