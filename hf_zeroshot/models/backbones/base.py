"""What the losses, the teacher and the search need of a network, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_zeroshot.models.head import OutputHead

IGNORED_LABEL = -100

Tensors = dict[str, Tensor]
Arguments = dict[str, object]
Compiler = Callable[[nn.Module], Callable[..., tuple[Tensor, ...]]]


class EncoderOutput:
    """What a network has made of a batch of sources: states (B,n,d), and a mask (B,n) that is true at real tokens."""

    def __init__(self, states: Tensor, mask: Tensor) -> None:
        self._states, self._mask = states, mask

    @property
    def states(self) -> Tensor:
        return self._states

    @property
    def mask(self) -> Tensor:
        return self._mask

    def detached(self) -> "EncoderOutput":
        return EncoderOutput(self.states.detach(), self.mask)


class DecoderState(Protocol):
    """A batch of translations that are being written."""

    def logits(self) -> Tensor:
        """Those (rows,V) of each row's next token."""

    def advance(self, tokens: Tensor, rows: Tensor | None, sources: Tensor | None) -> None:
        """Append `tokens` to the given rows, and drop the others. None keeps all.

        `sources` are the sentences that remain. Each has the same number of rows, and they stand together.
        """


class Backbone(ABC):
    shifts_labels: ClassVar[bool] = False  # whether its own loss takes each label from the next position

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.head = OutputHead(model)

    @abstractmethod
    def read(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        """Sources (B,n) as `Family.encoder_input` frames them."""

    @abstractmethod
    def predict(self, reading: EncoderOutput, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """The states (B,k,d) that the head turns into the word after each of `ids` (B,k)."""

    @abstractmethod
    def stacked(self, first: EncoderOutput, second: EncoderOutput, rows: Tensor) -> EncoderOutput:
        """The given rows of the first reading and then of the second, so that one pass predicts from both."""

    @abstractmethod
    def split_inputs(self, stock: Tensors) -> Tensors:
        """A collator's batch as the tensors of a `Batch`: the sources, and the labels with what precedes each."""

    def stock_inputs(self, split: Tensors) -> Tensors:
        """The reverse, for the model's own forward pass."""
        return split

    def completed(self, stock: Tensors) -> Tensors:
        """A collator's batch with all that the forward pass needs even if its labels are taken away."""
        return stock

    @abstractmethod
    def generation_inputs(self, stock: Tensors) -> Tensors:
        """What `generate` may see of a collator's batch."""

    def written(self, generated: Tensor, inputs: Tensors) -> Tensor:
        """What `generate` gave for `generation_inputs`, without any of the source."""
        return generated

    @abstractmethod
    def begin(self, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int) -> DecoderState:
        """Start to translate, from `Family.encoder_input` of each source and `Family.prompt`."""

    @abstractmethod
    def generate_arguments(
        self, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int, max_length: int, settings: Arguments
    ) -> tuple[Arguments, int]:
        """Returns the arguments that make the model's `generate` do the same, and where its output's new tokens start.

        `max_length` counts the prompt and not the source. `settings` are more arguments of `generate`.
        """

    @abstractmethod
    def stacks(self) -> list[nn.Module]:
        """The parts that text passes through before the head."""

    def embeddings(self) -> list[Tensor]:
        """Every matrix with a row for each token, once."""
        modules = [self.model.get_input_embeddings(), self.model.get_output_embeddings()]
        modules += [stack.embed_tokens for stack in self.stacks() if hasattr(stack, "embed_tokens")]
        return list({id(module.weight): module.weight for module in modules}.values())
