import pytest

from tests.docs.pages import Reader


@pytest.fixture
def read(make_lab, tmp_path):
    readers = []

    def begin(page, **fleet):
        lab = make_lab(**{"workers": 0, "pace": 0} | fleet)
        readers.append(Reader(lab, page, tmp_path))
        return lab, readers[-1]

    yield begin
    assert [line for reader in readers for line in reader.ahead] == []
