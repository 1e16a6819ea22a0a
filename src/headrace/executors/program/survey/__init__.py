"""Finds the variables of modules and classes that workers must be given."""
