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
    """Holds the states (B,n,d) of a batch of sources, and a mask (B,n) that is true at real tokens."""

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
    """Holds a batch of translations while they are generated."""

    def logits(self) -> Tensor:
        """Returns the logits (rows,V) of each row's next token."""

    def advance(self, tokens: Tensor, rows: Tensor | None, sources: Tensor | None) -> None:
        """Appends `tokens` to the given rows, and drops the others. None keeps all.

        `sources` are the sentences that remain. Each has the same number of rows, and they stand together.
        """


class Backbone(ABC):
    """Runs a model's encoder, decoder and head apart, in the same way for every kind of network."""

    shifts_labels: ClassVar[bool] = False  # whether its own loss takes each label from the next position

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.head = OutputHead(model)

    @abstractmethod
    def read(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        """Encodes sources (B,n), framed by the template's `encoder_input`."""

    @abstractmethod
    def predict(self, encoded: EncoderOutput, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns the states (B,k,d) that the head turns into the token after each of `ids` (B,k)."""

    @abstractmethod
    def stacked(self, first: EncoderOutput, second: EncoderOutput, rows: Tensor) -> EncoderOutput:
        """Joins the given rows of two encoder outputs, so that one decoder pass predicts from both."""

    @abstractmethod
    def split_inputs(self, stock: Tensors) -> Tensors:
        """Turns a collator's batch into the tensors of a `Batch`: sources, decoder inputs and labels."""

    def stock_inputs(self, split: Tensors) -> Tensors:
        """Turns the tensors of a `Batch` into arguments of the model's own forward pass."""
        return split

    def completed(self, stock: Tensors) -> Tensors:
        """Adds to a collator's batch what the forward pass needs once its labels are taken away."""
        return stock

    @abstractmethod
    def generation_inputs(self, stock: Tensors) -> Tensors:
        """Takes the answers out of a collator's batch, for `generate`."""

    def written(self, generated: Tensor, inputs: Tensors) -> Tensor:
        """Takes any of the source out of what `generate` gave for `generation_inputs`."""
        return generated

    @abstractmethod
    def begin(self, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int) -> DecoderState:
        """Starts to translate, from the template's `encoder_input` of each source and its `prompt`."""

    @abstractmethod
    def generate_arguments(
        self, sources: Sequence[Sequence[int]], prompt: Sequence[int], pad_id: int, max_length: int, settings: Arguments
    ) -> tuple[Arguments, int]:
        """Returns the arguments that make the model's `generate` do the same, and where its output's new tokens start.

        `max_length` counts the prompt and not the source. `settings` are more arguments of `generate`.
        """

    @abstractmethod
    def stacks(self) -> list[nn.Module]:
        """Lists the parts that text passes through before the head."""

    def embeddings(self) -> list[Tensor]:
        """Lists every matrix with a row for each token, once."""
        modules = [self.model.get_input_embeddings(), self.model.get_output_embeddings()]
        modules += [stack.embed_tokens for stack in self.stacks() if hasattr(stack, "embed_tokens")]
        return list({id(module.weight): module.weight for module in modules}.values())
