"""This module defines specjax's own errors. Each compared field of a `Manifest` has one."""

from typing import ClassVar


class StaleGeneration(RuntimeError):
    """Another round was published after this transaction began."""


class StaleCache(RuntimeError):
    """A state was stepped with another version of the weights than filled its caches."""


class NoTokenAllowed(ValueError):
    """A prompt's settings conflict: say, a grammar has ended and `min_new_tokens` bans the EOS."""


class OutOfMemory(ValueError, MemoryError):
    """A prompt does not fit in a device's memory, even alone. The message gives the sizes."""


class SaveError(ValueError):
    """A saved state is missing, damaged, or of a newer format."""


class ManifestMismatch(ValueError):
    """Two manifests differ. The subclass is that of the first field in which they do."""

    field: ClassVar[str]


class TargetRevisionMismatch(ManifestMismatch):
    """The target was loaded from another checkpoint."""

    field = "target_revision"


class AdapterMismatch(ManifestMismatch):
    """The target's weights are of another version, or were changed after loading."""

    field = "adapter"


class DtypeMismatch(ManifestMismatch):
    """The target's weights have another dtype."""

    field = "dtype"


class TokenMappingMismatch(ManifestMismatch):
    """The target's tokenizer gives its ids other meanings."""

    field = "token_mapping"


class EosMismatch(ManifestMismatch):
    """The target has other EOS ids."""

    field = "eos_ids"


class DrafterMismatch(ManifestMismatch):
    """The drafter is of another class, or has other fields."""

    field = "drafter"


class DraftRevisionMismatch(ManifestMismatch):
    """A draft model was loaded from another checkpoint."""

    field = "draft_revisions"


class DraftAdapterMismatch(ManifestMismatch):
    """A draft model's weights are of another version, or were changed after loading."""

    field = "draft_adapters"


class DraftDtypeMismatch(ManifestMismatch):
    """A draft model's weights have another dtype."""

    field = "draft_dtypes"


class ScheduleMismatch(ManifestMismatch):
    """The controller, or the number of drafts in a round, differs."""

    field = "schedule"


class RowsMismatch(ManifestMismatch):
    """The controller priced its drafts for another number of rows."""

    field = "rows"


class RuleMismatch(ManifestMismatch):
    """The acceptance rule is of another class, or has other fields."""

    field = "rule"


class ProcessorMismatch(ManifestMismatch):
    """The target's logits processors differ."""

    field = "processors"


class DraftProcessorMismatch(ManifestMismatch):
    """The drafter's logits processors differ."""

    field = "draft_processors"


class TemperatureMismatch(ManifestMismatch):
    """The temperature differs."""

    field = "temperature"


class SettingsMismatch(ManifestMismatch):
    """An optional sampling setting, such as `top_p`, differs."""

    field = "settings"


class LayoutMismatch(ManifestMismatch):
    """The cache layout differs."""

    field = "layout"


class RngStreamMismatch(ManifestMismatch):
    """The request's random key differs."""

    field = "rng_key"


class PrefixMismatch(ManifestMismatch):
    """The prompt or the published tokens differ."""

    field = "prefix"


class PromptLengthMismatch(ManifestMismatch):
    """The prompt has another length."""

    field = "prompt_length"


class BudgetMismatch(ManifestMismatch):
    """Another number of tokens may still be published."""

    field = "remaining"


class RngCounterMismatch(ManifestMismatch):
    """Other numbers of random draws are used up."""

    field = "rng_counters"


class CacheLengthMismatch(ManifestMismatch):
    """The target's cache holds another number of tokens."""

    field = "cache_length"


class PositionMismatch(ManifestMismatch):
    """The next round would feed other positions to the target."""

    field = "positions"
