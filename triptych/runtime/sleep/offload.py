"""A region whose contents wait in host memory while its replica sleeps."""

import torch
from torch import Tensor

from triptych.runtime.sleep.region import HostPages, Region, synchronize

# A checksum covers this many words of 8 bytes.
_CHECKSUM_WORDS = 2**13


class Offloaded:
    """Without `keeps_contents`, nothing is copied, and the region holds zeros when it wakes."""

    def __init__(self, region: Region, device: torch.device, keeps_contents: bool) -> None:
        self.region = region
        self.keeps_contents = keeps_contents
        self._device = device
        # Pinning is slow, so the copy's memory stays allocated from the first sleep on.
        self._host: Tensor | None = None
        self._checksums: Tensor | None = None

    @property
    def host_bytes(self) -> int:
        return 0 if self._host is None else self._host.nbytes

    def sleep(self) -> None:
        """A stage may have changed its weights. On a GPU, a checksum shows that far sooner than a copy would end."""
        if self.keeps_contents:
            contents = self.region.view(0, self.region.size)
            checksums = _checksums(contents)
            if self._host is None:
                self._host = self._allocate_host()
            if self._checksums is None or not torch.equal(checksums, self._checksums):
                self._host.copy_(contents)
                self._checksums = checksums
        synchronize(self._device)
        self.region.resize(0)

    def wake(self) -> None:
        """The copy may still be running when it returns."""
        self.region.resize(self.region.size)
        if self._host is not None:
            self.region.view(0, self.region.size).copy_(self._host, non_blocking=True)

    def _allocate_host(self) -> Tensor:
        host = HostPages(self.region.size).view(0, self.region.size)
        if self._device.type == "cuda":
            from triptych.runtime.sleep.cuda_pages import pin

            pin(host)
        return host


def _checksums(contents: Tensor) -> Tensor:
    """Sums that wrap around, on the host. A region's size is a multiple of 8 bytes."""
    words = contents.view(torch.int64)
    whole = len(words) // _CHECKSUM_WORDS * _CHECKSUM_WORDS
    return torch.cat((words[:whole].view(-1, _CHECKSUM_WORDS).sum(1), words[whole:].sum(0, keepdim=True))).cpu()
