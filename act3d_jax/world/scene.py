"""Reads a mesh file into coloured or textured triangles, with Z up."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh
from PIL.Image import Image
from trimesh.visual import ColorVisuals, TextureVisuals
from trimesh.visual.color import DEFAULT_COLOR, to_rgba
from trimesh.visual.material import PBRMaterial, color_image

from act3d_jax.errors import Act3dError
from act3d_jax.world.camera import Bounds

GREY = int(0.7 * 255)
_WHITE = 255
_Y_UP_SUFFIXES = (".glb", ".gltf")
_Y_UP_TO_Z_UP = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])


@dataclass(frozen=True, eq=False)
class Part:
    """Triangles that share a texture, or have none. A triangle's colour multiplies the texture."""

    vertices: np.ndarray  # float32[vertex, 3]
    faces: np.ndarray  # int32[triangle, 3]
    colours: np.ndarray  # uint8[triangle, 3]
    uv: np.ndarray | None = None  # float32[vertex, 2], from the texture's bottom left
    texture: np.ndarray | None = None  # uint8[height, width, 3]


@dataclass(frozen=True, eq=False)
class Scene:
    """A room's triangles. It hashes by identity, which is how the renderer knows one it has uploaded."""

    parts: tuple[Part, ...]
    bounds: Bounds


def load_scene(path: str | os.PathLike[str]) -> Scene:
    """Reads any mesh format that trimesh does. glTF is Y-up by definition; the rest are taken as Z-up."""
    path = Path(path)
    if not path.is_file():
        raise Act3dError(f"The mesh {path} {'is not a file' if path.exists() else 'does not exist'}.")
    try:
        parts = _read_parts(path)
    except Exception as error:  # trimesh's readers raise many kinds of error on a damaged file.
        raise Act3dError(f"Cannot read the mesh {path}: {_explain(error)}") from error
    if not parts:
        raise Act3dError(f"{path} has no triangles. A point cloud must be meshed before it can be rendered.")
    low = np.min([part.vertices.min(axis=0) for part in parts], axis=0)
    high = np.max([part.vertices.max(axis=0) for part in parts], axis=0)
    return Scene(tuple(parts), Bounds(tuple(low.tolist()), tuple(high.tolist())))


def _explain(error: Exception) -> str:
    if "PLY is unexpected length" in str(error):
        return "it is cut short, or is a binary PLY that mixes polygon sizes. Export it again as triangles."
    return f"{type(error).__name__}: {error}"


def _read_parts(path: Path) -> list[Part]:
    loaded = trimesh.load_scene(path, process=False)
    to_z_up = _Y_UP_TO_Z_UP if path.suffix.lower() in _Y_UP_SUFFIXES else np.eye(4)
    textures: dict[int, np.ndarray] = {}
    parts = []
    for node in loaded.graph.nodes_geometry:
        transform, name = loaded.graph[node]
        mesh = loaded.geometry[name]
        if isinstance(mesh, trimesh.Trimesh) and len(mesh.faces):
            parts.append(_part(mesh, to_z_up @ transform, textures))
    return parts


def _part(mesh: trimesh.Trimesh, transform: np.ndarray, textures: dict[int, np.ndarray]) -> Part:
    vertices = trimesh.transform_points(np.asarray(mesh.vertices), transform).astype(np.float32)
    faces = np.asarray(mesh.faces, np.int32)
    if not np.isfinite(vertices).all():
        raise ValueError("some vertices are not finite")
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise ValueError("a face names a vertex that does not exist")

    visual = mesh.visual
    colours = _own_colours(mesh, faces)
    uv = texture = tint = None
    if isinstance(visual, TextureVisuals):
        image, tint = _image_and_tint(visual)
        if image is not None and visual.uv is not None:
            # Many meshes of one file often share an atlas, which is worth holding only once.
            if id(image) not in textures:
                textures[id(image)] = np.asarray(image.convert("RGB"))
            uv, texture = np.asarray(visual.uv, np.float32), textures[id(image)]
    if colours is None:
        colours = np.full(faces.shape, GREY if texture is None and tint is None else _WHITE)
    if tint is not None:
        colours = colours.astype(np.uint16) * tint[:3] // 255
    return Part(vertices, faces, colours.astype(np.uint8), uv, texture)


def _own_colours(mesh: trimesh.Trimesh, faces: np.ndarray) -> np.ndarray | None:
    """One colour for each triangle, from its face or its vertices, if the file gives either."""
    visual = mesh.visual
    if isinstance(visual, ColorVisuals) and visual.kind == "face":
        return np.asarray(visual.face_colors)[:, :3]
    if isinstance(visual, ColorVisuals) and visual.kind == "vertex":
        vertex_colours = visual.vertex_colors
    else:
        # Where trimesh leaves the vertex colours of a glTF mesh that also has a material.
        vertex_colours = getattr(visual, "vertex_attributes", {}).get("color")
    if vertex_colours is None:
        return None
    if vertex_colours.dtype == np.uint16:
        vertex_colours = vertex_colours >> 8
    rgb = np.asarray(to_rgba(vertex_colours))[:, :3].astype(np.uint16)
    # In integers, so that three equal colours never truncate to the value below.
    return (rgb[faces[:, 0]] + rgb[faces[:, 1]] + rgb[faces[:, 2]]) // 3


def _image_and_tint(visual: TextureVisuals) -> tuple[Image | None, np.ndarray | None]:
    material = visual.material
    if isinstance(material, PBRMaterial):
        return material.baseColorTexture, material.baseColorFactor
    # trimesh fills in a placeholder image and colour where the file has none.
    if material.image is not None and material.image != color_image():
        return material.image, None
    return None, None if np.array_equal(material.diffuse, DEFAULT_COLOR) else material.diffuse
