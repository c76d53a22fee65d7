"""An input and an output for `lockstep batch`."""

import json

from tests.support.program import batch_line, lockstep


def request(name, **fields):
    return batch_line(name, {"prompt": f"Say {name}", "max_tokens": 4, "seed": 1, **fields})


class Job:
    def __init__(self, model, folder):
        self.model = model
        self.source, self.target = folder / "mes requêtes.jsonl", folder / "ré sultats.jsonl"

    def write(self, *lines):
        self.source.write_text("".join(line + "\n" for line in lines))

    def arguments(self):
        return ["batch", self.model, "-i", self.source, "-o", self.target, "--threads", 1]

    def run(self, *flags, **options):
        return lockstep(*self.arguments(), *flags, **options)

    def results(self):
        return [json.loads(line) for line in self.target.read_bytes().splitlines()]

    def texts(self):
        """By custom_id, of which there must be one each."""
        results = self.results()
        texts = {r["custom_id"]: r["response"]["body"]["choices"][0]["text"] for r in results}
        assert len(texts) == len(results)
        return texts

    def edit(self, change):
        results = self.results()
        for result in results:
            change(result)
        self.target.write_text("".join(json.dumps(result) + "\n" for result in results))

    def mark(self):
        """Marks each result, so that one that is kept can be told from one that is made again."""
        self.edit(lambda result: result.update(marked=True))

    def kept(self):
        return {result["custom_id"] for result in self.results() if "marked" in result}
