"""How each kind of object that pickle gets wrong is taken apart and rebuilt."""
