"""Keeps scenes in OpenGL as pyrender primitives, and draws them with pyrender's unlit shaders.

pyrender's own frame loop is left out: it always multisamples and reads depth, drops every mesh that is not in
the current scene, and spends longer in Python than a small room takes to draw.
"""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass
from functools import cache

import numpy as np

from act3d_jax.errors import Act3dError
from act3d_jax.world.camera import Lens
from act3d_jax.world.gl import GL, current_context, pyrender, shader_program
from act3d_jax.world.scene import Part, Scene

_BOTH_BUFFERS = GL.GL_COLOR_BUFFER_BIT | GL.GL_DEPTH_BUFFER_BIT  # ty: ignore[unsupported-operator]


@dataclass(frozen=True)
class _Upload:
    primitive: pyrender.Primitive
    texture: pyrender.Texture | None
    vertex_count: int


_uploads: weakref.WeakKeyDictionary[Scene, list[_Upload]] = weakref.WeakKeyDictionary()
# A scene can be collected in any thread and in the middle of a frame, so its buffers wait here to be freed.
_abandoned: deque[list[_Upload]] = deque()


def draw(scene: Scene, lens: Lens, to_clip: np.ndarray, depth: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The colour buffer and, if asked for, the depth buffer. Row 0 is at y = -1 in clip space."""
    with current_context():
        _free_abandoned()
        uploads = _uploads.get(scene) or _upload(scene)
        GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, _framebuffer(lens))
        GL.glViewport(0, 0, lens.width, lens.height)
        GL.glClear(_BOTH_BUFFERS)
        for upload in uploads:
            program, matrix_location = _program(textured=upload.texture is not None)
            program._bind()
            GL.glUniformMatrix4fv(matrix_location, 1, True, to_clip)
            if upload.texture is not None:
                upload.texture._bind()
            upload.primitive._bind()
            GL.glDrawArrays(GL.GL_TRIANGLES, 0, upload.vertex_count)

        frame = np.empty((lens.height, lens.width, 3), np.uint8)
        GL.glReadPixels(0, 0, lens.width, lens.height, GL.GL_RGB, GL.GL_UNSIGNED_BYTE, frame)
        if not depth:
            return frame, None
        depths = np.empty((lens.height, lens.width), np.float32)
        GL.glReadPixels(0, 0, lens.width, lens.height, GL.GL_DEPTH_COMPONENT, GL.GL_FLOAT, depths)
        return frame, depths


def _free_abandoned() -> None:
    while _abandoned:
        for upload in _abandoned.popleft():
            upload.primitive.delete()
            if upload.texture is not None:
                upload.texture.delete()


def _upload(scene: Scene) -> list[_Upload]:
    images = {id(part.texture): part.texture for part in scene.parts if part.texture is not None}
    textures = {key: _upload_texture(image) for key, image in images.items()}
    uploads = [
        _Upload(_upload_triangles(part), textures.get(id(part.texture)), part.faces.size)
        for part in scene.parts
    ]
    if code := GL.glGetError():
        _abandoned.append(uploads)
        raise Act3dError(
            f"OpenGL refused the scene (error {code:#x}): it or one of its textures is too large."
        )
    _uploads[scene] = uploads
    weakref.finalize(scene, _abandoned.append, uploads)
    return uploads


def _upload_triangles(part: Part) -> pyrender.Primitive:
    # No vertex is shared, so that each triangle can have its own colour.
    corners = part.faces.ravel()
    colours = np.ones((len(part.faces), 4), np.float32)
    colours[:, :3] = part.colours / 255
    primitive = pyrender.Primitive(
        positions=part.vertices[corners],
        color_0=colours.repeat(3, axis=0),
        texcoord_0=None if part.uv is None else part.uv[corners],
        material=_unused_material(),
    )
    primitive._add_to_context()
    # OpenGL now has its own copy.
    primitive.color_0 = primitive.texcoord_0 = None
    primitive.positions = np.empty((0, 3))
    return primitive


@cache
def _unused_material() -> pyrender.Material:
    """Without one, pyrender builds a new material for every primitive."""
    return pyrender.MetallicRoughnessMaterial()


def _upload_texture(image: np.ndarray) -> pyrender.Texture:
    # Mipmaps would blend unrelated patches of a scan's atlas.
    sampler = pyrender.Sampler(minFilter=GL.GL_LINEAR, magFilter=GL.GL_LINEAR)
    texture = pyrender.Texture(source=image, source_channels="RGB", sampler=sampler)
    GL.glPixelStorei(GL.GL_UNPACK_ALIGNMENT, 1)
    texture._add_to_context()
    return texture


@cache
def _program(textured: bool) -> tuple[shader_program.ShaderProgram, int]:
    """The shader, and the location of the one matrix that changes between frames."""
    # The locations follow the order in which a pyrender primitive lays out its attributes.
    attributes = ["TEXCOORD_0_LOC"] * textured + ["COLOR_0_LOC", "INST_M_LOC"]
    defines = {name: location for location, name in enumerate(attributes, start=1)}
    defines |= dict.fromkeys(["USE_METALLIC_MATERIAL"] + ["HAS_BASE_COLOR_TEX"] * textured, 1)
    program = shader_program.ShaderProgramCache().get_program("flat.vert", "flat.frag", defines=defines)
    program._add_to_context()
    program._bind()
    program.set_uniform("V", np.eye(4))
    program.set_uniform("M", np.eye(4))
    program.set_uniform("material.base_color_factor", np.ones(4))
    return program, GL.glGetUniformLocation(program._program_id, "P")


@cache
def _framebuffer(lens: Lens) -> int:
    framebuffer = GL.glGenFramebuffers(1)
    GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, framebuffer)
    for attachment, storage in (
        (GL.GL_COLOR_ATTACHMENT0, GL.GL_RGBA8),
        (GL.GL_DEPTH_ATTACHMENT, GL.GL_DEPTH_COMPONENT32F),
    ):
        buffer = GL.glGenRenderbuffers(1)
        GL.glBindRenderbuffer(GL.GL_RENDERBUFFER, buffer)
        GL.glRenderbufferStorage(GL.GL_RENDERBUFFER, storage, lens.width, lens.height)
        GL.glFramebufferRenderbuffer(GL.GL_FRAMEBUFFER, attachment, GL.GL_RENDERBUFFER, buffer)
    if GL.glGetError() or GL.glCheckFramebufferStatus(GL.GL_FRAMEBUFFER) != GL.GL_FRAMEBUFFER_COMPLETE:
        raise Act3dError(f"OpenGL cannot render frames as large as {lens.width}x{lens.height}.")
    GL.glEnable(GL.GL_DEPTH_TEST)
    GL.glPixelStorei(GL.GL_PACK_ALIGNMENT, 1)
    return int(framebuffer)
