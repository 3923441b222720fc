import pytest

from tests.deploy.streams import CHATS, answer
from tests.servers import serve


@pytest.fixture(scope="package")
def plain_server(checkpoint):
    with serve(checkpoint("llava"), "--served-model-name=tiny") as server:
        yield server


@pytest.fixture(scope="package")
def answers(plain_server):
    """Those of one server, with nothing before it."""
    answers = [answer(plain_server, body) for body in CHATS]
    assert len(set(answers)) == len(answers)  # so each depends on its image
    return answers
