"""The kinds of traffic that can be timed."""

from typing import NamedTuple


class Workload(NamedTuple):
    name: str
    clients: int
    output_tokens: int
    image_size: tuple[int, int] = (1024, 768)
    questions_per_image: int = 1

    def default_requests(self) -> int:
        """Enough that every client takes several turns, and comes back to a second image."""
        return max(self.clients * max(4, 2 * self.questions_per_image), 12)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", clients=1, output_tokens=128),
        Workload("caption", clients=64, output_tokens=128),
        Workload("tag", clients=64, output_tokens=4),
        Workload("photo", clients=16, output_tokens=32, image_size=(4032, 3024)),
        Workload("revisit", clients=16, output_tokens=32, questions_per_image=8),
    )
}
