"""The short account that ends a run."""

from vlmprep.report.text import byte_size
from vlmprep.store.manifest import Manifest, listed_files


def summary(manifest: Manifest, place: str) -> str:
    counts, statistics = manifest["counts"], manifest["statistics"]
    lines = [f"rows    {counts['read']:,} read, {counts['written']:,} written, {counts['rejected']:,} rejected"]
    lines += [f"  {reason}: {count:,}" for reason, count in manifest["rejected"].items()]
    if statistics["tokens"]:
        lines.append(
            f"tokens  {statistics['tokens']:,}, {statistics['supervised_tokens'] / statistics['tokens']:.1%} supervised"
        )
    if packing := manifest.get("packing"):
        lines.append(f"packs   {packing['packs']:,}, {packing['fill']:.1%} full")
    lines += [f"note    {count:,} {note}" for note, count in manifest["notes"].items()]
    lines.append(f"output  {place} ({byte_size(sum(file['bytes'] for file in listed_files(manifest)))})")
    return "\n".join(lines)
