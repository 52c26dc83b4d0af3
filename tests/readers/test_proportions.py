import numpy as np
import pytest

from spatialdeconv.readers.proportions import read_proportions
from support.vendor_writers import write_input_file


@pytest.mark.parametrize(
    ("content", "expected_types"),
    [
        ("spot,x,y,A,B\na,0,0,0.7,0.3\nb,1,0,0.1,0.9\n", ("A", "B")),
        ("spot,in_tissue,reads,A,B\na,1,900,0.7,0.3\nb,1,40,0.1,0.9\n", ("A", "B")),
        ("spot,imagecol,imagerow,nUMI,A,B\na,-20,5,900,7,3\nb,-30,5,40,0.1,0.9\n", ("A", "B")),
        ("spot,x,y\na,0.7,0.3\nb,0.1,0.9\n", ("x", "y")),
        ("spot,x,y\na,70,30\nb,10,90\n", ("x", "y")),
        ("barcode,sample,B\na,7,3\nb,0.1,0.9\n", ("sample", "B")),
    ],
)
def test_metadata_columns_are_excluded_from_types(content, expected_types, tmp_path):
    _, types, proportions = read_proportions(write_input_file(tmp_path / "a.csv", content))
    assert types == expected_types
    np.testing.assert_allclose(proportions, [[0.7, 0.3], [0.1, 0.9]])
