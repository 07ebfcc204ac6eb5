"""Run a notebook in a real kernel, printing each cell and its output. The file is not changed."""

import argparse
import re
import sys
import textwrap
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def as_text(output: Any) -> str:
    if output.output_type == "stream":
        return str(output.text)
    if output.output_type == "error":
        return "\n".join(output.traceback)
    return str(output.data.get("text/plain", ""))


def print_prose(cell: Any, cell_index: int) -> None:
    if cell.cell_type == "markdown":
        print(f"\n{cell.source}", flush=True)


def print_result(cell: Any, cell_index: int, execute_reply: Any) -> None:
    prompt = f"In [{execute_reply['content']['execution_count']}]: "
    print("\n" + prompt + textwrap.indent(cell.source, " " * len(prompt)).lstrip())
    for output in cell.outputs:
        text = as_text(output).rstrip()
        print(text if sys.stdout.isatty() else COLOUR.sub("", text), flush=True)
    if "raises-exception" in cell.metadata.get("tags", []):
        failed = execute_reply["content"]["status"] == "error"
        print(f"\n(That cell is meant to fail{'' if failed else ', but it did not'}.)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook")
    client = NotebookClient(
        nbformat.read(parser.parse_args().notebook, as_version=4),
        on_cell_start=print_prose,
        on_cell_executed=print_result,
        extra_arguments=["--log-level=ERROR"],
    )
    try:
        client.execute()
    except CellExecutionError as error:
        sys.exit(f"The notebook stopped at an unexpected {error.ename}.")


if __name__ == "__main__":
    main()
