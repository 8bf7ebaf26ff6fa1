"""What clings to a database's address when it is pasted."""


def unwrapped(address: str) -> str:
    address = address.strip().removeprefix("\ufeff")
    # Some readers of .env files leave the quotes on.
    if address[:1] in ("'", '"') and address.endswith(address[0]):
        return address[1:-1]
    return address
