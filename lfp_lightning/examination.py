"""What is measured of a run to find its faults, as a spectrum's record stores it in ``context["examination"]``."""

from typing import Literal, NotRequired, TypedDict

from torch import Tensor

Takes = Literal["values", "logits", "probabilities", "logarithms"]


class Meeting(TypedDict):
    """An operation of the loss in which a prediction meets its target.

    Attributes:
        function: The name of torch's loss function, or nothing for a loss that is written by hand.
        takes: What it takes the prediction for.
        activation: The network's last operation, where that bounds the prediction.
        reach: The least and the most that any weights could make of the prediction.
        normalised: The axis along which the prediction, or its exponential with ``is_logarithm``, sums to 1.
        target_sums: The least and the largest sum of a row's targets, where they are shaped like the prediction.
        labels: Whether the targets are the numbers of classes.
        levels: How many different targets there are, if all are whole numbers.
        out_of_reach: The relative error that is left if each target is met as nearly as ``reach`` allows.
    """

    function: str
    takes: Takes
    shape: tuple[int, ...]
    activation: str
    reach: tuple[float, float]
    normalised: int | None
    is_logarithm: bool
    target_range: tuple[float, float]
    target_sums: tuple[float, float] | None
    labels: bool
    levels: int | None
    out_of_reach: float


class LossFacts(TypedDict):
    """What one recorded step shows of the loss.

    Attributes:
        broadcast: The shapes of a prediction and of what it is paired with in every way.
        swapped: The loss function that has the prediction in the place of its target.
        singular: The operation that is not finite once the last activation saturates, such as "log of a sigmoid".
        inert: The terms that are not zero, and yet give no weight a gradient.
        detached: The share of the loss that was made of the network's output, and cut from its graph.
        penalty: The share that is made of weights alone.
        weights: Each term's factor in the loss, by name.
        scales: By a term's name, the size of the largest of the summands that are to cancel in it.
        differentiates: Whether the step takes a derivative of the network, as a PINN's does.
        mixes_rows: Whether one row's output depends on the others of a plain batch, BatchNorm aside.
    """

    meetings: list[Meeting]
    broadcast: tuple[tuple[int, ...], tuple[int, ...]] | None
    swapped: str | None
    singular: str | None
    inert: list[str]
    detached: float
    penalty: float
    weights: dict[str, float]
    scales: dict[str, float]
    differentiates: bool
    mixes_rows: bool


class Weights(TypedDict):
    """Some of a network's weight tensors: their share of them all, and the first few names."""

    share: float
    names: list[str]


class Units(TypedDict):
    """An activation, by the ``layer`` that feeds it.

    Attributes:
        is_hidden: Whether that layer is fed by another, and not by the input.
        idle: The share of the units that no input turns on, or of the values that lie in a flat tail.
        size: The root mean square of what it is given.
    """

    layer: str
    activation: str
    is_hidden: bool
    idle: float
    size: float


class Flow(TypedDict):
    """Where the gradient of a real step goes.

    Attributes:
        unreached: The trainable weights that the loss's graph does not hold; ``flat`` are those whose gradient is zero.
        left_out: Those in that graph that no optimizer has.
        fading: The first layer's gradient over the last one's.
        not_finite: The operation that makes a finite loss's gradient NaN.
        drops_graph: Whether a derivative in the loss has no gradient, for want of ``create_graph``.
        flat_derivative: Whether the step takes a derivative that is zero everywhere.
        layers: The names of the weight matrices, in the order of their use.
        dropout: The rate of each dropout that acts in training, by the name of its module.
        drops_in_eval: The modules whose dropout acts in eval mode too.
    """

    loss: float
    frozen: Weights
    unreached: Weights
    flat: Weights
    left_out: Weights
    fading: float
    not_finite: str | None
    drops_graph: bool
    flat_derivative: bool
    units: list[Units]
    layers: list[str]
    dropout: dict[str, float]
    drops_in_eval: list[str]


class Columns(TypedDict):
    """The finite values of each feature or channel, or of all as one, (columns,) each."""

    mean: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor


class DataFacts(TypedDict, total=False):
    """A probe's data, as the network and the loss get it.

    Attributes:
        grid: The shape of one example's target.
        classes: How many rows each class has.
        not_finite: Which of ``"inputs"`` and ``"targets"`` hold NaN or infinity.
        sorted_batches: The share of the batches that hold one class, from a loader that serves them in that order.
    """

    inputs: Columns
    targets: Columns
    grid: tuple[int, ...]
    classes: Tensor
    not_finite: list[str]
    sorted_batches: float


class Setting(TypedDict):
    """A number of the user's, under their own name for it."""

    name: str
    value: float | None


class Layer(TypedDict):
    """A weight matrix at the start. ``gain`` is a dense or convolutional layer's size over torch's own for it."""

    name: str
    gain: float | None
    outputs: int
    is_constant: bool


class Settings(TypedDict, total=False):
    """How the run is set up.

    Attributes:
        adapts: Whether the optimizer divides by the gradient's size, as Adam does.
        decouples: Whether its weight decay goes around that, as AdamW's does.
        scale: What sets the network's frequencies, such as its ω₀ or its number of modes.
        numbers: The module's own named numbers that may be the weights of terms.
        sequence_first: The recurrent and attention layers that take the batch on their second axis.
        pooling: The layers that lower a signal's resolution.
    """

    optimizers: int
    rate: Setting
    decay: Setting
    adapts: bool
    decouples: bool
    scheduler: str
    scale: Setting
    numbers: dict[str, float]
    layers: list[Layer]
    sequence_first: list[str]
    pooling: list[str]


class Baseline(TypedDict):
    """The better of ridge regression and nearest neighbours, each point being predicted without its own target.

    Attributes:
        error: As ``total_error``; for a classifier, its mistakes over those of guessing the commonest class.
        linear: The same for ridge regression alone.
        constant: The same for the mean of the targets, which is under 1 where they have a pattern in common.
        repeated: The share of these inputs that are among the training points too.
        novel: The share of their variance that lies in directions in which the training points have none.
        within: The same from this probe's other points, where ``error`` is from the training points.
        bands: The least error of either in each band, (B,).
    """

    error: float
    linear: float
    constant: float
    repeated: float
    novel: float
    within: float
    bands: Tensor


class Span(TypedDict):
    """The ``rank`` of a network's outputs over many inputs, and the least error that so many directions leave."""

    rank: int
    floor: float


class Remedy(TypedDict):
    """A change to try on the probe.

    Attributes:
        factor: Of the rate, for ``"scale"`` of the inputs, and for ``"shrink"`` of some layers' first weights.
        parts: What is standardised, or the layers that are initialised anew or shrunk.
        onward: Whether it goes on from the last weights, and does not start again from the first.
    """

    kind: Literal["none", "rate", "scale", "standardise", "no_decay", "no_dropout", "initialise", "shrink"]
    factor: NotRequired[float]
    parts: NotRequired[list[str]]
    onward: NotRequired[bool]


class Trial(TypedDict):
    """The ``loss`` after some ``steps`` with a remedy, on held-out data if there is any."""

    remedy: Remedy
    steps: int
    loss: float


class Ending(TypedDict, total=False):
    """What is measured after the last ``step``.

    Attributes:
        unmoved: The trainable weights that are exactly what they were at the start.
        alike: The layers whose units started with the same weights, and still have.
        weight_size: The sum of the squares of those that decay.
        output: The root mean square of the network's output on the probe, its spread over the points, and the median
            point's distance from the median output.
        is_affine: Whether the last layer's output is an affine function of the input.
        unseen: How many of an example's values have no effect on the output, and of how many.
        in_eval: The dropout and BatchNorm layers of a network that trained wholly in eval mode.
        trial_loss: The run's own loss, taken as a trial's is.
    """

    step: int
    loss: LossFacts
    flow: Flow
    unmoved: Weights
    alike: list[str]
    weight_size: float
    output: tuple[float, float, float]
    is_affine: bool
    unseen: tuple[int, int]
    span: Span
    in_eval: list[str]
    baseline: Baseline
    trials: list[Trial]
    trial_loss: float


class Examination(TypedDict, total=False):
    """All that is measured on one probe. A held-out one has only ``data``, and a ``baseline`` at the end.

    Attributes:
        carried_over: After how many updates in a row the next backward pass was seen to add to the old gradient.
        failed: Why each of the measurements that are missing could not be taken.
    """

    data: DataFacts
    settings: Settings
    loss: LossFacts
    flow: Flow
    carried_over: int
    end: Ending
    failed: list[str]
