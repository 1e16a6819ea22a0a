"""Why a loader is slow: what is made of its measurements, and how that is shown."""
