"""The files and datasets that the docs' examples take for granted."""

import json

from tests.datasets import write


def write_inputs(folder, bucket):
    def json_lines(name, rows):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    json_lines("corpus.jsonl", ({"text": f"Document {n}.", "score": n / 4} for n in range(300)))
    json_lines("tokens.jsonl", ({"input_ids": [n, n + 1]} for n in range(20)))
    (folder / "book.txt").write_text("One line.\nAnother.\n")
    for number, name in enumerate(("train", "web", "code")):
        write(f"{bucket}/{name}", 1000, first=1000 * number, size_limit=8192)
