"""``python -m loaderlab._site.opening PICTURE``: record and draw the landing page's timeline."""

import sys
import time

from torch.utils.data import DataLoader

from loaderlab import plots, setup, trace
from loaderlab.toy import ToyDataset

if __name__ == "__main__":
    setup()
    runs = {
        f"num_workers={workers}": trace(
            DataLoader(ToyDataset(32, delay=0.02), batch_size=4, num_workers=workers),
            step=lambda batch: time.sleep(0.04),
        )
        for workers in (0, 2)
    }
    figure = plots.timeline(runs, title="What does the training loop wait for?")
    figure.savefig(sys.argv[1], dpi=150)
