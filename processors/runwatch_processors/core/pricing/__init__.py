"""The cost of a model call, at the configured prices or those of genai-prices."""

from runwatch_processors.core.pricing.book import ConfiguredPrice, PriceBook

__all__ = ["ConfiguredPrice", "PriceBook"]
