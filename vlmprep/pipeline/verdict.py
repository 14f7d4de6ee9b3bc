"""Two judgements that a new dataset and an old one both face."""

from vlmprep.dataset.manifest import Manifest, manifest_bytes
from vlmprep.pipeline.origin import Origin
from vlmprep.storage.stamps import digest


def refusal(counts: dict[str, int], max_rejected: float) -> str | None:
    """Why these counts fail the run, if they do."""
    judged = counts["read"] - counts["duplicates"]
    if not counts["written"]:
        return f"none of the {counts['read']:,} rows read can be used"
    if (share := counts["rejected"] / judged) > max_rejected:
        rejected = f"{counts['rejected']:,} of {judged:,} rows ({share:.1%})"
        return f"{rejected} are rejected, over --max-rejected {max_rejected:g}"
    return None


def inputs_key(origin: Origin, manifest: Manifest) -> str:
    """Ties a log of input files to the settings and the dataset that it was taken for."""
    return digest(origin.listing.encode() + manifest_bytes(manifest))
