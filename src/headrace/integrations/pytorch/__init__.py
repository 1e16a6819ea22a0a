"""`hr.DataLoader`, a front with torch's interface on `runtime/calls.py`; and torch's placements.

sampling.py --indices--> iterator.py --requests--> fetching.py, in a worker
                             |       <--results--  transport.py
                          epoch.py, whose progress is a saved state
"""
