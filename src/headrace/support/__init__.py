"""Small tools that know nothing of pipelines: errors, checks of arguments, and wording."""
