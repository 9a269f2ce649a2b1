"""`pd-proxy load-adapter` and `unload-adapter`."""

from collections.abc import Mapping, Sequence
from urllib.parse import urlencode

from proxy.cli.client import Api, Target
from proxy.config.flags import Parser


def main(command: str, argv: Sequence[str], environ: Mapping[str, str]) -> None:
    verb = command.removesuffix("-adapter")
    parser = Parser(
        f"pd-proxy {command}", f"{verb.title()}s a LoRA adapter on every engine of its base model."
    )
    parser.add_flags(Target)
    parser.add_argument("name", metavar="NAME", help="the model name by which clients ask for it")
    if verb == "load":
        parser.add_argument("path", metavar="PATH", help="where the engines find it")
        parser.add_argument("--model", help="its base model, if the fleet has several")
        parser.add_argument("--replace", action="store_true", help="also where it is loaded")
    given = parser.parse(argv)
    body, path = {"lora_name": given.name}, f"/v1/{verb}_lora_adapter"
    if verb == "load":
        body |= {"lora_path": given.path} | ({"load_inplace": True} if given.replace else {})
        path += "?" + urlencode({"model": given.model or ""})
    changed = Api(given, environ).call("POST", path, "changed", body, is_slow=True)["changed"]
    print(f"{verb}ed on {', '.join(changed)}")
