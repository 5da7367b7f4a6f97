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

from act3d_jax.bucket import is_remote
from act3d_jax.errors import Act3dError
from act3d_jax.staging import Staging
from act3d_jax.world.camera import Bounds
from act3d_jax.world.side_files import SideFiles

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


def load_scene(path: str | os.PathLike[str], staging: Staging | None = None) -> Scene:
    """Reads any mesh format that trimesh does. glTF is Y-up by definition; the rest are taken as Z-up."""
    path = os.fspath(path)
    if not is_remote(path):
        if not (file := Path(path)).is_file():
            raise Act3dError(f"The mesh {path} {'is not a file' if file.exists() else 'does not exist'}.")
        return _read_scene(path, file, None)
    if staging is None:
        raise Act3dError(f"The mesh {path} is on a bucket, so it needs a Staging to be copied into.")
    with staging.file(path) as file, SideFiles(path, staging) as side_files:
        return _read_scene(path, file, side_files)


def _read_scene(path: str, file: Path, side_files: SideFiles | None) -> Scene:
    try:
        parts = _read_parts(file, side_files)
    except Exception as error:  # trimesh's readers raise many kinds of error on a damaged file.
        raise Act3dError(f"Cannot read the mesh {path}: {_explain(error)}") from error
    if not parts:
        raise Act3dError(f"{path} has no triangles. A point cloud must be meshed before it can be rendered.")
    vertices = np.concatenate([part.vertices for part in parts])
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    return Scene(tuple(parts), Bounds(tuple(low.tolist()), tuple(high.tolist())))


def _explain(error: Exception) -> str:
    if "PLY is unexpected length" in str(error):
        return "it is cut short, or is a binary PLY that mixes polygon sizes. Export it again as triangles."
    return f"{type(error).__name__}: {error}"


def _read_parts(path: Path, side_files: SideFiles | None) -> list[Part]:
    # trimesh splits a PLY's vertices by texture coordinate but leaves their colours in the old order.
    fix_texture = path.suffix.lower() == ".ply" and _names_texture(path)
    loaded = trimesh.load_scene(path, resolver=side_files, process=False, fix_texture=fix_texture)
    to_z_up = _Y_UP_TO_Z_UP if path.suffix.lower() in _Y_UP_SUFFIXES else np.eye(4)
    textures: dict[int, np.ndarray] = {}
    parts = []
    for node in loaded.graph.nodes_geometry:
        transform, name = loaded.graph[node]
        mesh = loaded.geometry[name]
        if isinstance(mesh, trimesh.Trimesh) and len(mesh.faces):
            parts.append(_part(mesh, to_z_up @ transform, textures))
    return parts


def _names_texture(ply: Path) -> bool:
    with ply.open("rb") as file:
        return b"texturefile" in file.read(4096).lower()


def _part(mesh: trimesh.Trimesh, transform: np.ndarray, textures: dict[int, np.ndarray]) -> Part:
    vertices = trimesh.transform_points(np.asarray(mesh.vertices), transform).astype(np.float32)
    faces = np.asarray(mesh.faces, np.int32)
    if not np.isfinite(vertices).all():
        raise ValueError("some vertices are not finite")
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise ValueError("a face names a vertex that does not exist")
    # trimesh reads an ASCII PLY that is cut short without complaint.
    if len(faces) < mesh.metadata.get("_ply_raw", {}).get("face", {}).get("length", 0):
        raise ValueError("it has fewer faces than its header declares")

    visual = mesh.visual
    uv = texture = tint = None
    if isinstance(visual, TextureVisuals):
        image, tint = _image_and_tint(visual)
        if image is not None and visual.uv is not None:
            # Many meshes of one file often share an atlas, which is worth holding only once.
            if id(image) not in textures:
                textures[id(image)] = np.asarray(image.convert("RGB"))
            uv, texture = np.asarray(visual.uv, np.float32), textures[id(image)]
    colours = _own_colours(mesh, faces, textured=texture is not None)
    if colours is None:
        colours = np.full(faces.shape, GREY if texture is None and tint is None else _WHITE)
    if tint is not None:
        colours = colours.astype(np.uint16) * tint[:3] // 255
    return Part(vertices, faces, colours.astype(np.uint8), uv, texture)


def _own_colours(mesh: trimesh.Trimesh, faces: np.ndarray, textured: bool) -> np.ndarray | None:
    """One colour for each triangle, from its face or its vertices, if the file gives either."""
    visual = mesh.visual
    if isinstance(visual, ColorVisuals):
        face_colours = visual.face_colors if visual.kind == "face" else None
        vertex_colours = visual.vertex_colors if visual.kind == "vertex" else None
    else:
        # Beside a material, trimesh leaves colours in attributes. glTF's are on the visual and multiply the
        # texture. Those of other formats are on the mesh and only repeat it.
        face_colours = None if textured else mesh.face_attributes.get("color")
        vertex_colours = None if textured else mesh.vertex_attributes.get("color")
        vertex_colours = getattr(visual, "vertex_attributes", {}).get("color", vertex_colours)
    if face_colours is not None:
        return np.asarray(to_rgba(face_colours))[:, :3]
    if vertex_colours is None:
        return None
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
