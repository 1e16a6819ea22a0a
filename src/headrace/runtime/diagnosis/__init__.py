"""Why a loader is slow: what is measured while it runs, and what is made of that."""
