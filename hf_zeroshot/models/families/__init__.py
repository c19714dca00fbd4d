"""One file for each family of checkpoints. Importing it here enters it in `FAMILIES`."""

# ruff: noqa: F401
from hf_zeroshot.models.families.causal import CausalFamily
from hf_zeroshot.models.families.madlad import MadladFamily
from hf_zeroshot.models.families.marian import MarianFamily
from hf_zeroshot.models.families.mbart25 import Mbart25Family
from hf_zeroshot.models.families.small100 import Small100Family
from hf_zeroshot.models.families.source_tag import SourceTagFamily
from hf_zeroshot.models.families.t5 import T5Family
from hf_zeroshot.models.families.target_tag import TargetTagFamily
from hf_zeroshot.models.families.translategemma import TranslateGemmaFamily
from hf_zeroshot.models.family import FAMILIES
