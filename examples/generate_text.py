"""Continues a text greedily with a decoder such as SmolLM2, from onnxruntime-genai's builder or from Optimum.

Usage: generate_text.py MODEL.onnx TOKENIZER.json PROMPT COUNT
"""

import sys

from tokenizers import Tokenizer

import tercel

path, vocabulary, prompt, count = sys.argv[1:]
tokenizer = Tokenizer.from_file(vocabulary)
tokens = tokenizer.encode(prompt).ids
model = tercel.LanguageModel(path)
tokens += model.generate(tokens, max_new_tokens=int(count), temperature=0)
print(tokenizer.decode(tokens))
