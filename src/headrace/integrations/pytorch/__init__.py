"""`hr.DataLoader`: torch's interface and batches, on the engine's `CallLoader`.

    sampling.py --indices--> iterator.py --requests--> pool.py --> fetching.py, in a worker
                                 |       <------------results----- transport.py
                              epoch.py --progress--> states.py

`data_loader.py` is the public class. `draws.py` and `own_states.py` save and restore what decides
the order, and `changes.py` tells when persistent workers have an old copy of the dataset.
"""
