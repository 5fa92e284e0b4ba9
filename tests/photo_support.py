"""Helpers for the tests of decoding, encoding and metadata, which need no model."""

import io
import struct
import zlib
from xml.etree import ElementTree

import tifffile
from PIL import Image

from ct2.images.provenance import mark_colorized
from ct2.images.read import Photo
from ct2.images.write import write_photo

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"


def decode_page(data):
    [page] = Photo(data).iter_pages()
    return page


def convert_photo(data, format):
    """Decodes, marks and encodes `data`, as colorizing does."""
    pages, buffer = list(Photo(data).iter_pages()), io.BytesIO()
    for page in pages:
        if page.pixels.ndim == 2:
            page.pixels = page.pixels[..., None].repeat(3, axis=2)
        mark_colorized(page.metadata, "0123abcd")
    write_photo(pages, format, buffer)
    return buffer.getvalue()


def open_image(data):
    image = Image.open(io.BytesIO(data))
    image.load()
    return image


def encode_tiff(array, **options):
    return encode_tiff_directories([(array, options)])


def encode_tiff_directories(directories):
    """`directories` are (array, options). A `bigtiff` or `byteorder` in the first applies to all."""
    buffer, file_keys = io.BytesIO(), ("bigtiff", "byteorder")
    file_options = {key: value for key, value in directories[0][1].items() if key in file_keys}
    with tifffile.TiffWriter(buffer, **file_options) as writer:
        for array, options in directories:
            writer.write(
                array, metadata=None, **{k: options[k] for k in options.keys() - file_keys}
            )
    return buffer.getvalue()


def insert_png_chunk(data, kind, payload):
    chunk = struct.pack(">I4s", len(payload), kind) + payload
    return data[:33] + chunk + struct.pack(">I", zlib.crc32(chunk[4:])) + data[33:]


def build_box(kind, payload):
    return struct.pack(">I4s", len(payload) + 8, kind) + payload


def build_xmp(content="", attributes="", **namespaces):
    declarations = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in namespaces.items())
    return (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}">'
        f'<rdf:Description rdf:about="" {declarations} {attributes}>{content}</rdf:Description>'
        "</rdf:RDF></x:xmpmeta>"
    ).encode()


def find_xmp(data):
    """Returns the first packet in a file of any format, as a packet scanner does."""
    end = b"</x:xmpmeta>"
    return data[data.index(b"<x:xmpmeta") : data.index(end) + len(end)]


def find_xmp_values(packet, local_name):
    """Returns the text of each attribute, element or list item that has `local_name`."""
    values = []
    for element in ElementTree.fromstring(packet).iter():
        values += [value for key, value in element.items() if key.endswith("}" + local_name)]
        if element.tag.endswith("}" + local_name):
            values += [item.text for item in element.iter() if not len(item)]
    return values
