"""Fetching and reading the files of a model from another library.

Only JSON and safetensors are read, so nothing is unpickled, and no code of the model's is run.
"""

from contextlib import suppress
from pathlib import Path

from pmoe.engine.checkpoints.export import CONFIG, WEIGHTS, read_json, read_tensors
from pmoe.errors import UserError
from pmoe.models.networks.build import Shape
from pmoe.models.networks.config import ModelConfig, TimmConfig
from pmoe.models.networks.foreign import Pretrained, convert
from pmoe.models.networks.transformers_models import PREPROCESSOR

SHARD_INDEX = f"{WEIGHTS}.index.json"


def download(name: str) -> Path:
    """The folder of `owner/model` or `owner/model@revision`, in the hub's cache."""
    from huggingface_hub import errors, hf_hub_download

    repo, _, revision = name.partition("@")
    try:
        folder = Path(hf_hub_download(repo, CONFIG, revision=revision or None)).parent

        def fetch(*files: str) -> None:
            # The folder is named for its commit, so all files come from that one.
            for file in files:
                hf_hub_download(repo, file, revision=folder.name)

        if "model_type" in read_json(folder / CONFIG):
            with suppress(errors.RemoteEntryNotFoundError):
                fetch(PREPROCESSOR)
        try:
            fetch(WEIGHTS)
        except errors.EntryNotFoundError:
            fetch(SHARD_INDEX)
            fetch(*(file.name for file in _weight_files(folder)))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        cause = " ".join(str(error).split()[:25])
        raise UserError(
            f"cannot get {CONFIG} and {WEIGHTS} of {name} from the Hugging Face hub ({cause}); "
            "check the name, or download them and give their folder"
        ) from error
    return folder


def on_hub(name: str, model: ModelConfig) -> str:
    """timm keeps the weights of a few names in other repositories, and of some in none."""
    if isinstance(model, TimmConfig) and name == f"timm/{model.name}":
        from pmoe.models.networks.timm_network import hub_name

        return hub_name(model.name)
    return name


def _weight_files(path: Path) -> list[Path]:
    folder = path if path.is_dir() else path.parent
    if (folder / SHARD_INDEX).is_file():
        shards = sorted(
            {folder / Path(name).name for name in read_json(folder / SHARD_INDEX)["weight_map"].values()}
        )
        if path in (*shards, folder / SHARD_INDEX) or (path == folder and not (folder / WEIGHTS).exists()):
            return shards
    if (file := path / WEIGHTS if path.is_dir() else path).suffix != ".safetensors" or not file.is_file():
        raise UserError(
            f"train.init={path} has no safetensors weights, and other formats can run code as they load; "
            "convert a file that you trust with safetensors.torch.save_file"
        )
    return [file]


def read_pretrained(path: Path, model: ModelConfig, shape: Shape) -> Pretrained:
    """`path` is a safetensors file, or the folder of a `model.safetensors` or of its shards."""
    files = _weight_files(path)
    tensors = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
    config = read_json(file) if (file := files[0].with_name(CONFIG)).is_file() else None
    if isinstance(model, TimmConfig):
        # Only now, as importing timm takes seconds.
        from pmoe.models.networks.timm_weights import adapt

        return adapt(path, tensors, config, model, shape)
    return convert(path, tensors, config, shape.channels)
