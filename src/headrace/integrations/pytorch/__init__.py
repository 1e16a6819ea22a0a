"""`hr.DataLoader`: torch's interface and batches, on the engine's `CallLoader`.

    sampling.py --indices--> iterator.py --requests--> pool.py --> fetching.py, in a worker
                                 |       <------------results----- transport.py
                              epoch.py --progress--> states.py

`data_loader.py` is the public class. `draws.py` and `own_states.py` save and restore what decides
the order, and `changes.py` tells when persistent workers have an old copy of the dataset.

The launcher is started through `multiprocessing`, so under fork the workers are copies of the
trainer, and no program is sent. Every result says where its worker is after it. So a resume, a
recovery and an older iterator that goes on are one thing: new workers, each told where to start.
"""
