"""The README's opening shows what a run prints."""

import re
from pathlib import Path

import pytest

from notebook import Notebook

pytestmark = [pytest.mark.unforked, pytest.mark.gpus(2)]

README = Path(__file__).parents[2] / "README.md"
MODEL = """\
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.head = nn.Embedding(100, 64), nn.Linear(64, 10)
    def forward(self, ids):
        h = self.tok(ids)
        return self.head(h.mean(1))
"""
DATA = """\
import torch, model
net = model.Net().to("cuda:1")
loader = [(torch.randint(100, (32, 64)), torch.randint(10, (32,))) for _ in range(140)]
loader[137][0][3, 17] = 100
"""
TRAIN = """\
def train(net, loader):
    opt, losses = torch.optim.SGD(net.parameters(), 0.1), []
    for ids, labels in loader:
        ids, labels = ids.cuda(), labels.cuda()
        logits = net(ids)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        opt.zero_grad(); loss.backward(); opt.step()
        losses.append(loss.item())
"""


def test_the_first_report_is_a_real_runs(machine, child_env, tmp_path):
    load, cell, shown = re.findall(r"```\w*\n(.*?)```", README.read_text(), re.DOTALL)[:3]
    (tmp_path / "model.py").write_text(MODEL)
    env = child_env(2, STAND_IN_FAULTS="vectorized_gather_kernel=710@138", COLUMNS="")
    with Notebook(env) as notebook:
        for source in (f"%cd -q {tmp_path}\n{load}", DATA, TRAIN):
            assert notebook.run(source).ok
        report = notebook.run(cell).text.strip()
    assert report == shown.strip()
