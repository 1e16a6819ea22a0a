"""The page of `Episode.show` and `headrace view`, which plays episodes and fetches nothing.

Each column becomes a *track* of plain values that fits a budget of bytes: a camera (`cameras.py`),
a plot (`plots.py`) or text (`texts.py`). `recording.py` divides an episode's budget among its
tracks, and `listing.py` a page's among its episodes. `page.py` puts them into `page.html` as JSON.
The scripts set every name and value as text, so nothing in the data can become markup.
"""
