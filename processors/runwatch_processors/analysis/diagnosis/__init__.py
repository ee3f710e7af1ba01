"""Why a run ended as it did. `verdict.diagnose` is behind `runwatch why`, the API, the run page and alerts."""
