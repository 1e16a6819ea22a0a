"""The state that lives in modules, libraries and the process, and in no object of the pipeline."""
