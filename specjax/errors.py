"""The errors that specjax has its own names for. Each field of a `Manifest` has its own."""

from typing import ClassVar


class StaleGeneration(RuntimeError):
    """Another round was published after this transaction began."""


class StaleCache(RuntimeError):
    """A state was stepped with another version of the weights than filled its caches."""


class NoTokenAllowed(ValueError):
    """A prompt's settings conflict: say, a grammar has ended and `min_new_tokens` bans the EOS."""


class SaveError(ValueError):
    """A saved state is missing, damaged, or of a newer format."""


class ManifestMismatch(ValueError):
    """Two manifests differ. The subclass is that of the first field in which they do."""

    field: ClassVar[str]


class TargetRevisionMismatch(ManifestMismatch):
    field = "target_revision"


class AdapterMismatch(ManifestMismatch):
    field = "adapter"


class DtypeMismatch(ManifestMismatch):
    field = "dtype"


class TokenMappingMismatch(ManifestMismatch):
    field = "token_mapping"


class EosMismatch(ManifestMismatch):
    field = "eos_ids"


class DrafterMismatch(ManifestMismatch):
    field = "drafter"


class DraftRevisionMismatch(ManifestMismatch):
    field = "draft_revisions"


class DraftAdapterMismatch(ManifestMismatch):
    field = "draft_adapters"


class DraftDtypeMismatch(ManifestMismatch):
    field = "draft_dtypes"


class ScheduleMismatch(ManifestMismatch):
    field = "schedule"


class RuleMismatch(ManifestMismatch):
    field = "rule"


class ProcessorMismatch(ManifestMismatch):
    field = "processors"


class DraftProcessorMismatch(ManifestMismatch):
    field = "draft_processors"


class TemperatureMismatch(ManifestMismatch):
    field = "temperature"


class SettingsMismatch(ManifestMismatch):
    field = "settings"


class LayoutMismatch(ManifestMismatch):
    field = "layout"


class RngStreamMismatch(ManifestMismatch):
    field = "rng_key"


class PrefixMismatch(ManifestMismatch):
    field = "prefix"


class PromptLengthMismatch(ManifestMismatch):
    field = "prompt_length"


class BudgetMismatch(ManifestMismatch):
    field = "remaining"


class RngCounterMismatch(ManifestMismatch):
    field = "rng_counters"


class CacheLengthMismatch(ManifestMismatch):
    field = "cache_length"


class PositionMismatch(ManifestMismatch):
    field = "positions"
