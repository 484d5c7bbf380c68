"""The peer for mv and staple: python simpleitk_script.py mv|staple SET OUTPUT"""

import sys
from pathlib import Path

import SimpleITK as sitk

method, atlases, output = sys.argv[1:]
maps = [sitk.ReadImage(file) for file in sorted(Path(atlases, "labels").iterdir())]
sitk.WriteImage({"mv": sitk.LabelVoting, "staple": sitk.MultiLabelSTAPLE}[method](maps), output)
