"""The baseline: a careful PyTorch loop in one-thread processes that share their weights.

Each process holds the data as float tensors, reuses one model and `torch.optim.SGD`, and takes a
share of the cohort balanced by size. On a GPU there is one process.
"""

import time

import numpy as np
import torch
import torch.multiprocessing as mp
from torch.nn import functional as F
from workloads import LR


def train_share(model, optimizer, start, total, x, y, orders, batch_size):
    """Train each client from `start`, and leave the sum of rows × weights in `total`."""
    params = list(model.parameters())
    torch._foreach_zero_(total)
    for order in orders:
        with torch.no_grad():
            torch._foreach_copy_(params, start)
        rows = torch.as_tensor(order, device=x.device)
        for inputs, labels in zip(
            x[rows].split(batch_size), y[rows].split(batch_size), strict=True
        ):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        with torch.no_grad():
            torch._foreach_add_(total, params, alpha=len(order))


def serve(pipe, workload, start, total, x, y):
    torch.set_num_threads(1)
    model = workload.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    while (orders := pipe.recv()) is not None:
        train_share(model, optimizer, start, total, x, y, orders, workload.batch_size)
        pipe.send(None)


def balance(orders, processes):
    shares, loads = [[] for _ in range(processes)], np.zeros(processes)
    for order in sorted(orders, key=len, reverse=True):
        shares[loads.argmin()].append(order)
        loads[loads.argmin()] += len(order)
    return shares


def run(workload, x, y, rounds, *, processes, device):
    """Play `rounds`, each a list of clients' rows in batch order. Returns seconds and weights."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = workload.model().to(device)
    start = [p.detach().clone().share_memory_() for p in model.parameters()]
    totals = [[torch.zeros_like(p).share_memory_() for p in start] for _ in range(processes)]
    pipes = []
    if device == "cpu":
        context = mp.get_context("fork")
        for total in totals:
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, workload, start, total, x, y)).start()
            pipes.append(ours)
    else:
        x, y, optimizer = x.to(device), y.to(device), torch.optim.SGD(model.parameters(), lr=LR)
    seconds = []
    for orders in rounds:
        began = time.perf_counter()
        if pipes:
            for pipe, share in zip(pipes, balance(orders, processes), strict=True):
                pipe.send(share)
            for pipe in pipes:
                pipe.recv()
        else:
            train_share(model, optimizer, start, totals[0], x, y, orders, workload.batch_size)
        for weight, *sums in zip(start, *totals, strict=True):
            torch.div(sum(sums), sum(map(len, orders)), out=weight)
        start[0].sum().item()  # waits for a GPU
        seconds.append(time.perf_counter() - began)
    for pipe in pipes:
        pipe.send(None)
    return seconds, start
