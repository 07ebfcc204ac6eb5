"""A small model in a file of its own, its training loop and its data."""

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
TRAIN = """\
def train(net, loader):
    opt, losses = torch.optim.SGD(net.parameters(), 0.1), []
    for ids, labels in loader:
        logits = net(ids.to(net.tok.weight.device))
        loss = torch.nn.functional.cross_entropy(logits, labels.to(logits.device))
        opt.zero_grad(); loss.backward(); opt.step()
        losses.append(loss.item())
"""
DATA = """\
import torch, model
net = model.Net().cuda()
loader = [(torch.randint(100, (8, 16)), torch.randint(10, (8,))) for _ in range(140)]
"""
