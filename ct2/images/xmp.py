"""Parses, edits and serializes XMP packets. Properties are matched by namespace, not by prefix."""

import html
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import cast
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

NAMESPACES = {
    "x": "adobe:ns:meta/",
    "xml": "http://www.w3.org/XML/1998/namespace",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpNote": "http://ns.adobe.com/xmp/note/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
    "ct2": "urn:ct2:xmp/1.0/",
}
_ARRAY_TYPES = {
    "dc:title": "rdf:Alt", "dc:description": "rdf:Alt", "dc:rights": "rdf:Alt",
    "exif:UserComment": "rdf:Alt", "dc:creator": "rdf:Seq", "dc:subject": "rdf:Bag",
    "photoshop:SupplementalCategories": "rdf:Bag", "ct2:Text": "rdf:Bag",
}  # fmt: skip
_ABOUT = f"{{{NAMESPACES['rdf']}}}about"
_MAX_DEPTH = 64  # the serializer is recursive
_NON_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_PACKET_START = '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
_PACKET_END = '<?xpacket end="w"?>'


def qualify_name(name: str) -> str:
    """Converts a name such as `dc:title` to ElementTree's `{namespace}title`."""
    prefix, local_name = name.split(":")
    return f"{{{NAMESPACES[prefix]}}}{local_name}"


def decode_text(data: bytes) -> str:
    """Decodes metadata text, whose encoding is rarely declared."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


class Xmp:
    """An editable packet. One that is not valid XMP is kept as the text of `ct2:UnparsedXMP`."""

    def __init__(self, packet: bytes | None = None) -> None:
        self._prefixes: dict[str, str] = {}  # by namespace, as the packet declares them
        self.root = Element(qualify_name("rdf:RDF"))
        text = _NON_XML_CHARACTERS.sub("", decode_text(packet or b""))
        if text.strip():
            try:
                self.root = self._parse_rdf(text)
            except ElementTree.ParseError:
                self.add_property("ct2:UnparsedXMP", [text])

    def _parse_rdf(self, text: str) -> Element:
        if "<!DOCTYPE" in text:  # only a DTD can declare entities
            raise ElementTree.ParseError("XMP must not have a DTD")
        parser: ElementTree.XMLPullParser = ElementTree.XMLPullParser(["start", "start-ns"])
        parser.feed(text[text.find("<") : text.rfind(">") + 1])
        parser.close()
        root = None
        for event, value in cast(Iterator[tuple[str, Element]], parser.read_events()):
            if event == "start-ns":
                prefix, namespace = cast(tuple[str, str], value)
                self._prefixes.setdefault(namespace, prefix)
            elif root is None and value.tag == self.root.tag:
                root = value
        level = [] if root is None else [root]
        for _ in range(_MAX_DEPTH):
            level = [child for element in level for child in element]
        if root is None or level:
            raise ElementTree.ParseError(f"expected rdf:RDF with a depth under {_MAX_DEPTH}")
        return root

    def get_property(self, name: str) -> str | None:
        """Returns the text of a top-level property, with a list's items concatenated."""
        key = qualify_name(name)
        for description in self.root:
            if key in description.attrib:
                return description.get(key)
            if (element := description.find(key)) is not None:
                return "".join(element.itertext())
        return None

    def add_property(self, name: str, values: list[str]) -> None:
        """Adds a top-level property, or extends a list. Other types join `values` with newlines."""
        if not len(self.root):
            SubElement(self.root, qualify_name("rdf:Description"), {_ABOUT: ""})
        values = [_NON_XML_CHARACTERS.sub("", value) for value in values]
        if name not in _ARRAY_TYPES:
            SubElement(self.root[0], qualify_name(name)).text = "\n".join(values)
            return
        array = self.root.find(f"*/{qualify_name(name)}/*")
        if array is None:
            element = SubElement(self.root[0], qualify_name(name))
            array = SubElement(element, qualify_name(_ARRAY_TYPES[name]))
        attributes = {}
        if _ARRAY_TYPES[name] == "rdf:Alt":
            values, attributes = ["\n".join(values)], {qualify_name("xml:lang"): "x-default"}
        for value in values:
            SubElement(array, qualify_name("rdf:li"), attributes).text = value

    def remove_properties(self, matches: Callable[[str], object]) -> None:
        """Removes each top-level property whose qualified name `matches`."""
        for description in self.root:
            description[:] = [child for child in description if not matches(child.tag)]
            description.attrib = {
                key: value
                for key, value in description.items()
                if key == _ABOUT or not matches(key)
            }
        self.root[:] = [item for item in self.root if len(item) or item.attrib.keys() - {_ABOUT}]

    def merge(self, other: Xmp) -> None:
        self._prefixes = other._prefixes | self._prefixes
        self.root.extend(other.root)

    def measure_properties(self) -> Counter[str]:
        """Returns an upper bound of each top-level property's serialized size in bytes."""
        sizes = Counter[str]()
        for description in self.root:
            attributes = (Element(key, value=value) for key, value in description.items())
            for element in (*attributes, *description):
                sizes[element.tag] += len(self._serialize_element(element).encode())
        return sizes

    def serialize(self, has_wrapper: bool = True) -> bytes:
        """Returns UTF-8 with the source's prefixes. The wrapper is the `xpacket` instructions."""
        rdf = self._serialize_element(self.root)
        text = f'<x:xmpmeta xmlns:x="{NAMESPACES["x"]}">{rdf}</x:xmpmeta>'
        return (_PACKET_START + text + _PACKET_END if has_wrapper else text).encode()

    def _serialize_element(self, root: Element) -> str:
        """ElementTree's serializer is not used, because its prefixes are global to the process."""
        preferred = {uri: prefix for prefix, uri in NAMESPACES.items()} | self._prefixes
        used = {NAMESPACES["xml"]: "xml"}

        def add_prefix(name: str) -> str:
            if name[0] != "{":
                return name
            uri, _, local_name = name[1:].rpartition("}")
            if uri not in used:
                prefix = preferred.get(uri) or "ns"
                while prefix in used.values():
                    prefix += str(len(used))
                used[uri] = prefix
            return f"{used[uri]}:{local_name}"

        def format_element(element: Element) -> str:
            name = add_prefix(element.tag)
            children = "".join([format_element(child) for child in element])
            attributes = [f' {add_prefix(k)}="{_escape_attribute(v)}"' for k, v in element.items()]
            if element is root:
                declared = list(used.items())[1:]
                attributes += [f' xmlns:{p}="{_escape_attribute(uri)}"' for uri, p in declared]
            content = children or html.escape(element.text or "", False).replace("\r", "&#13;")
            return f"<{name}{''.join(attributes)}>{content}</{name}>"

        return format_element(root)


def _escape_attribute(value: str) -> str:
    escaped = html.escape(value, False).replace('"', "&quot;")
    return escaped.replace("\t", "&#9;").replace("\n", "&#10;").replace("\r", "&#13;")


def get_field(parent: Element, name: str) -> str | None:
    """Returns the first value of `name` under `parent`, stored as an attribute or an element."""
    key = qualify_name(name)
    for element in parent.iter():
        if key in element.attrib or element.tag == key:
            return element.get(key, element.text)
    return None


def set_field(parent: Element, name: str, value: str) -> None:
    """Replaces every existing value of `name` under `parent`."""
    key = qualify_name(name)
    for element in parent.iter():
        if key in element.attrib:
            element.set(key, value)
        elif element.tag == key:
            element.text = value
