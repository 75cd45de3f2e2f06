"""What one rank sends and receives in a collective. Every rank works out its own part of the same plan."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from meshtwin.ops.ccl.rules.orders import Chain, Order, sum_of

Owners = tuple[int, ...]  # the rank of each device
ByPeer = tuple[tuple[int, tuple[int, ...]], ...]  # ranks, each with the items that travel to or from it
Counts = tuple[tuple[int, int], ...]  # ranks, each with a number of items


def crosses(lines: tuple[Chain, ...], owners: Owners) -> bool:
    return any(owners[device] != owners[line[0]] for line in lines for device in line)


class Traffic(NamedTuple):
    sends: ByPeer
    receives: ByPeer


def _traffic(moves: list[tuple[int, int, int]], rank: int) -> Traffic:
    """One rank's part of a list of (source, target, item)."""
    sends: dict[int, tuple[int, ...]] = {}
    receives: dict[int, tuple[int, ...]] = {}
    for source, target, item in sorted(moves):
        if source == rank:
            sends[target] = (*sends.get(target, ()), item)
        elif target == rank:
            receives[source] = (*receives.get(source, ()), item)
    return Traffic(tuple(sends.items()), tuple(receives.items()))


@lru_cache(maxsize=256)
def gather_route(lines: tuple[Chain, ...], owners: Owners, rank: int) -> Traffic:
    """Each device's shard goes once to every other rank that has a device in its line."""
    moves = [
        (owners[device], target, device)
        for line in lines
        for target in {owners[device] for device in line}
        for device in line
        if owners[device] != target
    ]
    return _traffic(moves, rank)


@lru_cache(maxsize=256)
def ring_route(lines: tuple[Chain, ...], owners: Owners, rank: int) -> tuple[Traffic, ...]:
    """The steps in which the slices of a fused gather pass from neighbour to neighbour.

    A slice enters a rank once, from the direction that brings it first, as all of that rank's devices share it. The
    slices are numbered through all the lines.
    """
    steps: dict[int, list[tuple[int, int, int]]] = {}
    for number, line in enumerate(lines):
        size, ranks = len(line), [owners[device] for device in line]
        for target in set(ranks):
            first = ranks.index(target)
            last = first + ranks.count(target) - 1
            for slice_ in (*range(first), *range(last + 1, size)):
                forward, backward = (first - slice_) % size, (slice_ - last) % size
                neighbour = ranks[first - 1 if forward <= backward else (last + 1) % size]
                steps.setdefault(min(forward, backward), []).append((neighbour, target, number * size + slice_))
    return tuple(_traffic(steps[step], rank) for step in sorted(steps))


class Job(NamedTuple):
    """A sum of terms. With lines of R devices on a mesh of D, term d·R + j is device d's copy of slice j, and term
    D·R + n is the nth partial sum that this rank receives."""

    variants: tuple[tuple[Chain, Chain], ...]
    own: int | None


class Relay(NamedTuple):
    """Sums to compute and then send, in the order of `sends`, and the partial sums that arrive meanwhile."""

    jobs: tuple[Job, ...]
    sends: Counts
    receives: Counts


class SumRoute(NamedTuple):
    relays: tuple[Relay, ...]
    results: tuple[tuple[int, Job], ...]  # each of this rank's devices, and its final sum


class _Leg(NamedTuple):
    """The part of a chain that lies on one rank, and goes on to another."""

    step: int
    source: int
    target: int
    term: int  # by which the next leg refers to its result, until the terms are numbered by arrival
    variants: list[Chain]


@lru_cache(maxsize=256)
def sum_route(lines: tuple[Chain, ...], order: Order, owners: Owners, rank: int) -> SumRoute:
    """A reduce-scatter, with each chain cut where it leaves a rank: only its partial sum travels."""
    size = len(lines[0])
    first_partial = len(owners) * size
    legs: list[_Leg] = []

    def cut(variants: list[Chain], slice_: int, home: int) -> list[Chain]:
        """Add the legs of one side of a sum, and return what is left for its home rank."""
        longest = max(variants, key=len)
        runs = [(owner, set(run)) for owner, run in groupby(longest, owners.__getitem__)]
        terms: list[Chain] = [() for _ in variants]
        for step, (owner, run) in enumerate(runs):
            terms = [
                (*before, *(device * size + slice_ for device in chain if device in run))
                for before, chain in zip(terms, variants, strict=True)
            ]
            target = runs[step + 1][0] if step + 1 < len(runs) else home
            if target != owner:
                term = first_partial + len(legs)
                # A variant that has not begun yet repeats the other, and the next leg leaves its result out.
                legs.append(_Leg(step, owner, target, term, [each or max(terms, key=len) for each in terms]))
                terms = [(term,) if each else () for each in terms]
        return terms

    def whole(variants: list[Chain], slice_: int, home: int) -> list[Chain]:
        """Each term travels on its own."""
        return [tuple(cut([(device,)], slice_, home)[0][0] for device in chain) for chain in variants]

    send, results = whole if order in (Order.DIRECT, Order.PAIRS) else cut, []
    for line in lines:
        if all(owners[device] != rank for device in line):
            continue
        for slice_, device in enumerate(line):
            variants, adds_own = sum_of(order, size, slice_)
            left, right = (
                send([tuple(line[position] for position in chain) for chain in side], slice_, owners[device])
                for side in zip(*variants, strict=True)
            )
            if owners[device] == rank:
                results.append((device, left, right, device * size + slice_ if adds_own else None))

    legs.sort()
    arrivals = {leg.term: first_partial + n for n, leg in enumerate(leg for leg in legs if leg.target == rank)}

    def job(left: list[Chain], right: list[Chain], own: int | None) -> Job:
        left, right = ([tuple(arrivals.get(term, term) for term in chain) for chain in side] for side in (left, right))
        return Job(tuple(zip(left, right, strict=True)), own)

    relays = []
    for _, group in groupby(legs, lambda leg: leg.step):
        step = list(group)
        leaving = [leg for leg in step if leg.source == rank]
        jobs = tuple(job(leg.variants, [() for _ in leg.variants], None) for leg in leaving)
        sends, receives = Counter(leg.target for leg in leaving), Counter(n.source for n in step if n.target == rank)
        relays.append(Relay(jobs, tuple(sends.items()), tuple(receives.items())))
    return SumRoute(tuple(relays), tuple((device, job(*rest)) for device, *rest in sorted(results)))  # type: ignore[arg-type]
