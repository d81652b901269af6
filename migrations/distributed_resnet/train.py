"""Train a small ResNet on synthetic images, in the manner of a 2019 ImageNet script."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from apex import amp
from apex.parallel import DistributedDataParallel as DDP
from apex.parallel import convert_syncbn_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data.distributed import DistributedSampler

CLASSES = 10


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", default=3, type=int)
    parser.add_argument("-b", "--batch-size", default=16, type=int, help="for each process")
    parser.add_argument("--lr", default=0.4, type=float, help="for a global batch of 256")
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--loss-scale", default="128.0", help='a number, or "dynamic"')
    parser.add_argument("--print-freq", default=4, type=int)
    parser.add_argument("--seed", default=0, type=int)
    parser.add_argument("--local_rank", default=0, type=int)
    return parser.parse_args()


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if stride != 1 or inputs != outputs:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        )
        self.layers = nn.Sequential(BasicBlock(8, 8, 1), BasicBlock(8, 16, 2))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(16, CLASSES)

    def forward(self, x):
        x = self.avgpool(self.layers(self.stem(x)))
        return self.fc(x.view(x.size(0), -1))


def make_datasets():
    """Each class is a texture under noise. Every rank draws the same images."""
    textures = torch.randn(CLASSES, 3, 2, 2).repeat(1, 1, 4, 4)
    targets = torch.randint(CLASSES, (320,))
    images = textures[targets] + 0.5 * torch.randn(320, 3, 8, 8)
    return TensorDataset(images[:256], targets[:256]), TensorDataset(images[256:], targets[256:])


def accuracy(output, target, topk=(1,)):
    """The percentage of samples whose target is among the k largest outputs, for each k."""
    _, pred = output.topk(max(topk), 1, True, True)
    pred = pred.t()
    correct = pred.eq(target.view(1, -1).expand_as(pred))
    return [correct[:k].view(-1).float().sum(0) * 100.0 / target.size(0) for k in topk]


def measure(loss, output, target, args):
    """The loss and the top-1 and top-5 accuracy of one batch, averaged over the ranks."""
    values = torch.stack([loss.data, *accuracy(output.data, target, topk=(1, 5))])
    if args.distributed:
        dist.all_reduce(values, op=dist.ReduceOp.SUM)
    return values / args.world_size


def report(title, values, args):
    if args.local_rank == 0:
        loss, top1, top5 = values.tolist()
        print(f"{title}  loss {loss:.4f}  top-1 {top1:.1f}  top-5 {top5:.1f}", flush=True)


def train(loader, model, criterion, optimizer, epoch, args):
    model.train()
    for step, (images, target) in enumerate(loader, 1):
        images, target = images.to(args.device), target.to(args.device)
        output = model(images)
        loss = criterion(output, target)
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
        if step % args.print_freq == 0:
            title = f"epoch {epoch} [{step}/{len(loader)}]"
            report(title, measure(loss, output, target, args), args)


@torch.no_grad()
def validate(loader, model, criterion, epoch, args):
    model.eval()
    batches = []
    for images, target in loader:
        images, target = images.to(args.device), target.to(args.device)
        output = model(images)
        batches.append(measure(criterion(output, target), output, target, args))
    report(f"epoch {epoch} validation", torch.stack(batches).mean(0), args)


def main():
    args = parse()
    args.world_size = int(os.environ.get("WORLD_SIZE", 1))
    args.distributed = args.world_size > 1
    use_cuda = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    args.device = torch.device("cuda", args.local_rank) if use_cuda else torch.device("cpu")
    if use_cuda:
        torch.cuda.set_device(args.device)
        torch.backends.cudnn.deterministic = True
    if args.distributed:
        dist.init_process_group(backend="nccl" if use_cuda else "gloo", init_method="env://")
    rank = dist.get_rank() if args.distributed else 0

    torch.manual_seed(args.seed)
    train_loader, val_loader = (
        DataLoader(data, args.batch_size, sampler=DistributedSampler(data, args.world_size, rank))
        for data in make_datasets()
    )
    model = convert_syncbn_model(ResNet()).to(args.device)
    lr = args.lr * args.batch_size * args.world_size / 256
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=args.opt_level, loss_scale=args.loss_scale
    )
    if args.distributed:
        model = DDP(model)
    criterion = nn.CrossEntropyLoss()

    for epoch in range(args.epochs):
        train_loader.sampler.set_epoch(epoch)
        train(train_loader, model, criterion, optimizer, epoch, args)
        validate(val_loader, model, criterion, epoch, args)
    if args.distributed:
        time.sleep(0.1)  # torch 2.4 can hang if gloo is closed straight after a collective
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
