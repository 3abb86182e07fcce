"""The public benchmarks: their domains, layouts and sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Suite:
    """Attributes:
    domains: From each short name to its folder's name and its official number of images.
    layout: `folders` of class folders, `lists` of NAME_train.txt and NAME_test.txt, or `npz`.
    tasks: As `source→target`; by default every pair.
    preset: The one that gives the papers' protocol.
    backbones: By source domain, where they are not the preset's.
    per_class: Whether the score is the mean over classes.
    stresses: Whether its tasks are camera faults and class mixes, and its scores gains.
    """

    title: str
    where: str = ""
    domains: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    layout: str = "folders"
    tasks: tuple[str, ...] = ()
    preset: str | None = None
    backbones: Mapping[str, str] = field(default_factory=dict)
    per_class: bool = False
    stresses: bool = False


_OFFICE = "https://faculty.cc.gatech.edu/~judy/domainadapt/"

SUITES = {
    "digits": Suite(
        "Digits",
        "torchvision, which downloads it",
        {"M": ("mnist", 70_000), "U": ("usps", 9_298), "S": ("svhn", 99_289)},
        layout="npz",
        tasks=("M→U", "U→M", "S→M"),
        preset="digits",
        backbones={"M": "lenet", "U": "lenet", "S": "dtn"},
    ),
    "office31": Suite(
        "Office-31",
        _OFFICE,
        {"A": ("amazon", 2_817), "D": ("dslr", 498), "W": ("webcam", 795)},
        preset="office31",
    ),
    "office-home": Suite(
        "Office-Home",
        "https://www.hemanthdv.org/officeHomeDataset.html",
        {
            "Ar": ("Art", 2_427),
            "Cl": ("Clipart", 4_365),
            "Pr": ("Product", 4_439),
            "Re": ("Real World", 4_357),
        },
        preset="office-home",
    ),
    "office-caltech": Suite(
        "Office-Caltech",
        f"{_OFFICE} and Caltech-256, keeping the ten classes that they share",
        {"A": ("amazon", 958), "C": ("caltech", 1_123), "D": ("dslr", 157), "W": ("webcam", 295)},
        preset="office-caltech",
    ),
    "visda": Suite(
        "VisDA-C",
        "https://github.com/VisionLearningGroup/taskcv-2017-public",
        {"S": ("train", 152_397), "R": ("validation", 55_388)},
        tasks=("S→R",),
        preset="visda",
        per_class=True,
    ),
    "domainnet": Suite(
        "DomainNet",
        "https://ai.bu.edu/M3SDA/ (the cleaned version, with its lists)",
        {
            "C": ("clipart", 48_129),
            "I": ("infograph", 51_605),
            "P": ("painting", 72_266),
            "Q": ("quickdraw", 172_500),
            "R": ("real", 172_947),
            "S": ("sketch", 69_128),
        },
        layout="lists",
    ),
    "pacs": Suite(
        "PACS",
        "https://domaingeneralization.github.io/#data",
        {
            "A": ("art_painting", 2_048),
            "C": ("cartoon", 2_344),
            "P": ("photo", 1_670),
            "S": ("sketch", 3_929),
        },
        backbones=dict.fromkeys("ACPS", "resnet18"),
    ),
    "folder": Suite("Domains"),
    "robustness": Suite("Robustness", stresses=True),
}
