"""The command that saves a front end's features."""

from argparse import Namespace
from pathlib import Path

from nnmcu import api
from nnmcu.api.overwriting import check_outputs
from nnmcu.cli.screen import show
from nnmcu.errors import BadInput
from nnmcu.options import DataOptions, keywords, paths
from nnmcu.text import printable


def features(args: Namespace) -> int:
    if args.data is None:
        raise BadInput("there are no signals to compute features of", "give --data")
    check_outputs([args.out], [args.frontend, *map(Path, paths(args, DataOptions).values())])
    found = api.features(args.frontend, precision=args.precision, **keywords(args, DataOptions))
    found.save(args.out)
    lines = [f"note: {note}" for note in found.notes]
    lines.append(f"wrote {args.out}: x has the shape {'x'.join(map(str, found.x.shape))}")
    result = {"shape": found.x.shape, "classes": found.class_names, "notes": found.notes}
    show(args.json, result, "\n".join(map(printable, lines)))
    return 0
