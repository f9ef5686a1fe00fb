"""A throwaway authority, and a certificate from it that serves for a server and a client alike."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def make(folder):
    """Writes ca.pem, cert.pem and key.pem."""
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "cert")}
    names = {name: x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]) for name in keys}
    hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    for name, key in keys.items():
        builder = x509.CertificateBuilder(
            names["ca"], names[name], key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        for extension, critical in (
            (x509.BasicConstraints(name == "ca", None), True),
            (x509.KeyUsage(True, False, False, False, False, name == "ca", False, False, False), True),
            (x509.SubjectAlternativeName(hosts), False),
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(keys["ca"].public_key()), False),
        ):
            builder = builder.add_extension(extension, critical)
        signed = builder.sign(keys["ca"], hashes.SHA256())
        (folder / f"{name}.pem").write_bytes(signed.public_bytes(serialization.Encoding.PEM))
    form = (
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "key.pem").write_bytes(keys["cert"].private_bytes(*form))
