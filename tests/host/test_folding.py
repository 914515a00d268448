import json
from collections import Counter

from arena._host.folding import FoldReport, Left


def test_a_report_comes_back_from_json():
    left = [Left("Expand", "mask", "growth", "it would grow")]
    report = FoldReport(folded=Counter(Transpose=2), left=left, nodes_before=5, bytes_after=8)
    again = FoldReport.from_dict(json.loads(json.dumps(report.to_dict())))
    assert again == report and str(again) == str(report)
