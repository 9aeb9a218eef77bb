"""Language models: generation, chat and an OpenAI-compatible server. Text needs the extra `chat`."""

from .model import Generation, LanguageModel

__all__ = ["Generation", "LanguageModel"]
