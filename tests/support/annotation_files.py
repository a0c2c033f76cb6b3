"""Annotation files in each tool's format, from regions given as a class and its rings."""

import json


def ring(left, right, top=0, bottom=100):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def feature(rings, **properties):
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}, "properties": properties}


def geojson(*regions, **members):
    """As QuPath writes it."""
    features = [feature(rings, objectType="annotation", classification={"name": name}) for name, *rings in regions]
    return json.dumps({"type": "FeatureCollection", "features": features, **members})


def asap(*regions):
    text = ""
    for name, points in regions:
        vertices = [f'<Coordinate Order="{n}" X="{x},0" Y="{y}"/>' for n, (x, y) in enumerate(points[:-1])]
        shuffled = "".join(vertices[::2] + vertices[1::2])
        text += f'<Annotation Type="Polygon" PartOfGroup="{name}">{shuffled}</Annotation>'
    return f"<ASAP_Annotations><Annotations>{text}</Annotations></ASAP_Annotations>"


def xml_region(points, attributes='Type="0"', tag="Vertex"):
    vertices = "".join(f'<{tag} X="{x}" Y="{y}"/>' for x, y in points)
    return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"


def layers(*named):
    text = "".join(
        f'<Annotation Id="1" Name="{name}"><Regions>{regions}</Regions></Annotation>' for name, regions in named
    )
    return f"<Annotations>{text}</Annotations>"


def aperio(*regions):
    return layers(*((name, xml_region(points)) for name, points in regions))


def halo(*regions):
    return layers(*((name, xml_region(points, 'Type="Polygon" NegativeROA="0"', "V")) for name, points in regions))
