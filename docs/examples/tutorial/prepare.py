"""Download the model, and write the training text: paragraphs of Python's language reference."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer

AutoTokenizer.from_pretrained("distilbert/distilgpt2")
AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

paragraphs = (" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n"))
texts = list(dict.fromkeys(text for text in paragraphs if len(text) > 200))[:400]
lines = [json.dumps({"row": row, "text": text}) + "\n" for row, text in enumerate(texts)]

Path("data").mkdir(exist_ok=True)
for part in range(4):
    Path(f"data/part-{part}.jsonl").write_text("".join(lines[100 * part : 100 * (part + 1)]))
print(f"wrote {len(lines)} rows to data/")
